"""Writing a failing graph as a script that needs only torch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportkit._debug.compare import limits
from exportkit._debug.minify.errors import outcome
from exportkit._debug.minify.function_source import source_of
from exportkit._debug.minify.graph_source import GraphSource
from exportkit._debug.minify.listing import listing
from exportkit._debug.minify.predicates import BackendPredicate, DiffersFromEager, is_dynamic
from exportkit._errors import UnsupportedError

_SCRIPT_NAMES = ("load", "main", "build_graph")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Conditions:
    """How a graph was found to fail. The defaults are those in force now."""

    fails: Callable[..., object]
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    rng_state: torch.Tensor = field(default_factory=torch.get_rng_state)


def write_repro(
    folder: Path,
    reduced: GraphModule | ExportedProgram,
    args: Sequence[Any],
    conditions: Conditions,
) -> Path:
    """Write the files aside first, so that a failure leaves an earlier repro whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        _write(Path(aside), reduced, args, conditions)
        for file in list(Path(aside).iterdir()):
            file.replace(folder / file.name)
    return folder / "repro.py"


def _write(
    folder: Path,
    reduced: GraphModule | ExportedProgram,
    args: Sequence[Any],
    conditions: Conditions,
) -> None:
    graph = GraphSource(reduced) if isinstance(reduced, GraphModule) else None
    if graph is None:
        _save(torch.export.save, reduced, folder / "program.pt2")
    state = graph.state if graph else {}
    saved = {"args": tuple(args), "state": state, "rng_state": conditions.rng_state}
    _save(torch.save, saved, folder / "inputs.pt")
    check = _check(conditions.fails)
    template = resources.files(__package__).joinpath("repro.py.jinja").read_text(encoding="utf-8")
    script = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        version=torch.__version__,
        listing=listing(reduced, args).encode("ascii", "backslashreplace").decode().splitlines(),
        imports=sorted({"pathlib", "sys", "torch", *(graph.imports if graph else ())}),
        graph_source=graph and graph.text,
        weights_only=not torch.serialization.get_unsafe_globals_in_checkpoint(folder / "inputs.pt"),
        propagate="user_source" in check and any("val" in n.meta for n in reduced.graph.nodes),
        dynamic=is_dynamic(reduced),
        grad_enabled=conditions.grad_enabled,
        **check,
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")


def _save(save: Callable[[Any, Path], object], value: object, path: Path) -> None:
    _, failure = outcome(save, value, path)
    if failure is not None:
        raise UnsupportedError(f"torch cannot save {path.name} for the repro: {failure.text}")


def _check(fails: Callable[..., object]) -> dict[str, Any]:
    """How the script repeats the check that failed."""
    if not isinstance(fails, BackendPredicate):
        source = source_of(fails, "fails", _SCRIPT_NAMES)
        return {"check": "predicate", "user_source": source} if source else {"check": "none"}
    check: dict[str, Any] = {"check": "raises"}
    if isinstance(fails, DiffersFromEager):
        zeros = {dtype: torch.zeros(1, dtype=dtype, device="cpu") for dtype in _FLOATS}
        tolerances = {dtype: limits(zero, zero, fails.tolerance) for dtype, zero in zeros.items()}
        check = {"check": "differs", "tolerances": tolerances}
    if isinstance(fails.backend, str):
        return {**check, "backend_name": repr(fails.backend)}
    source = source_of(fails.backend, "backend", _SCRIPT_NAMES)
    return {**check, "user_source": source} if source else {"check": "none"}
