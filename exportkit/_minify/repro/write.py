"""Writing the files of a repro: the script, its inputs and, for a program, the program."""

from __future__ import annotations

import tempfile
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from exportkit._errors import UnsupportedError
from exportkit._minify.listing import listing
from exportkit._minify.predicates.api import BackendPredicate, DiffersFromEager, is_dynamic
from exportkit._minify.predicates.errors import outcome
from exportkit._minify.repro.check import COMPARING, REPRODUCED, problem_with
from exportkit._minify.repro.function_source import source_of
from exportkit._minify.repro.graph_source import GraphSource
from exportkit._stored import stored
from exportkit._templates import filled_template
from exportkit._tensors.compare import SMALLEST_SCALE, limits
from exportkit._torch.generators import States, generator_states

_SCRIPT_NAMES = ("load", "main", "build_graph")
_IMPORTS = ("pathlib", "sys", "torch", "traceback")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A script gets this long to import torch and start, plus a multiple of the search's slowest call.
_STARTING_SECONDS = 120
_SLOWDOWN = 10
_NO_SOURCE = (
    "the predicate or back end could not be copied into it; define it with `def` at the top level "
    "of a module, or add the check to the script by hand"
)


@stored
@dataclass(frozen=True)
class Conditions:
    """The conditions under which a graph failed, which a script must set up again.

    The grad mode and the random state are by default the current ones.

    Attributes:
        seconds: How long the slowest call of `fails` took.
    """

    fails: Callable[..., object]
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    rng_states: States = field(default_factory=generator_states)
    seconds: float = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rng_state" in state:  # The first release kept only that of the CPU.
            state["rng_states"] = {"cpu": [state.pop("rng_state")]}
        vars(self).update(state)


def write_repro(
    folder: Path,
    reduced: GraphModule | ExportedProgram,
    args: Sequence[Any],
    conditions: Conditions,
    run: bool,
) -> tuple[Path, str | None]:
    """Write a repro. Its files are moved in last, so a failure leaves an earlier one whole.

    Returns:
        The script, and why it does not show the failure, if it was run and does not.
    """
    folder.mkdir(parents=True, exist_ok=True)
    script, check = folder / "repro.py", _check_variables(conditions.fails)
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        _write(Path(aside), reduced, args, conditions, check)
        for file in list(Path(aside).iterdir()):
            file.replace(folder / file.name)
    if not run:
        return script, None
    seconds = _STARTING_SECONDS + _SLOWDOWN * conditions.seconds
    has_check = check["check"] != "none"
    problem = problem_with(script, conditions.fails, seconds) if has_check else _NO_SOURCE
    if problem is not None:
        note = f"When it was written, this script did not show the failure: {problem}."
        lines = textwrap.wrap(note.encode("unicode_escape").decode(), 98)
        # Python would read "coding:" in one of the first two lines as the name of an encoding.
        comment = "".join(f"# {line}".rstrip() + "\n" for line in ["Note", "", *lines])
        script.write_text(comment + script.read_text(encoding="utf-8"), encoding="utf-8")
    return script, problem


def _write(
    folder: Path,
    reduced: GraphModule | ExportedProgram,
    args: Sequence[Any],
    conditions: Conditions,
    check: dict[str, Any],
) -> None:
    graph = GraphSource(reduced) if isinstance(reduced, GraphModule) else None
    if graph is None:
        _save(torch.export.save, reduced, folder / "program.pt2")
    state = graph.state if graph else {}
    saved = {"args": tuple(args), "state": state, "rng_states": conditions.rng_states}
    _save(torch.save, saved, folder / "inputs.pt")
    script = filled_template(
        __package__,
        "repro.py.jinja",
        version=torch.__version__,
        listing=listing(reduced, args).encode("ascii", "backslashreplace").decode().splitlines(),
        imports=sorted({*_IMPORTS, *(graph.imports if graph else ())}),
        graph_source=graph and graph.text,
        weights_only=not torch.serialization.get_unsafe_globals_in_checkpoint(folder / "inputs.pt"),
        propagate="user_source" in check and any("val" in n.meta for n in reduced.graph.nodes),
        dynamic=is_dynamic(reduced),
        grad_enabled=conditions.grad_enabled,
        reproduced=REPRODUCED,
        comparing=COMPARING,
        **{"user_source": None, "backend_name": None, **check},
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")


def _save(save: Callable[[Any, Path], object], value: object, path: Path) -> None:
    _, failure = outcome(save, value, path)
    if failure is not None:
        raise UnsupportedError(f"torch cannot save {path.name} for the repro: {failure.text}")


def _check_variables(fails: Callable[..., object]) -> dict[str, Any]:
    """The variables of the template that say how the script repeats the check that failed."""
    if not isinstance(fails, BackendPredicate):
        source = source_of(fails, "fails", _SCRIPT_NAMES)
        return {"check": "predicate", "user_source": source} if source else {"check": "none"}
    check: dict[str, Any] = {"check": "raises"}
    if isinstance(fails, DiffersFromEager):
        zeros = {dtype: torch.zeros(1, dtype=dtype, device="cpu") for dtype in _FLOATS}
        tolerances = {dtype: limits(zero, zero, fails.tolerance) for dtype, zero in zeros.items()}
        check = {"check": "differs", "tolerances": tolerances}
        check["smallest_scale"] = SMALLEST_SCALE
        check["least_size"] = fails.first.least_size if fails.first else 0
    if isinstance(fails.backend, str):
        return {**check, "backend_name": repr(fails.backend)}
    source = source_of(fails.backend, "backend", _SCRIPT_NAMES)
    return {**check, "user_source": source} if source else {"check": "none"}
