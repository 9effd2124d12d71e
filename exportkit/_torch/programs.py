"""The private parts of an `ExportedProgram`: its guards, and what it is put together from."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NoReturn

from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule

from exportkit._errors import GraphError
from exportkit._torch import private_names

with private_names():
    from torch._export.verifier import SpecViolationError as SpecViolationError


def with_parts(program: ExportedProgram, **parts: Any) -> ExportedProgram:
    """A shallow copy of a program with some parts replaced, such as `graph_module=...`.

    torch's constructor cannot be used. It would rewrite the graph, and derive the guards again from
    a shape environment that a loaded program does not have.
    """
    result = copy.copy(program)
    vars(result).update({f"_{name}": part for name, part in parts.items()})
    return result


def guards_of(program: ExportedProgram) -> list[str]:
    """The conditions on inputs that `program.module()` checks, as Python source."""
    return list(program._guards_code)


def set_guards_(program: ExportedProgram, guards: Iterable[str]) -> None:
    program._guards_code = list(guards)


class _Released(dict[str, Any]):
    """Replaces a released `state_dict` or `constants`, and raises on any attempt to read it."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise GraphError(
            "this program let go of its weights in freeze(..., release_weights=True). Use the "
            "frozen program, or export the model again."
        )

    __getitem__ = __contains__ = __iter__ = get = keys = values = items = _refuse


def release_weights_(program: ExportedProgram) -> None:
    """Drop the program's references to its weights, without emptying the shared dictionaries."""
    program._state_dict = _Released()
    program._constants = _Released()


def load_archive(path: str) -> tuple[dict[str, ExportedProgram], dict[str, Any]]:
    """The programs and the AOTInductor packages in an archive, by name."""
    with private_names():
        from torch.export.pt2_archive._package import load_pt2

    contents = load_pt2(path)
    return contents.exported_programs, contents.aoti_runners


def saved_graph_module(model: Any) -> tuple[GraphModule, ExportGraphSignature]:
    """The graph and signature in a saved program's JSON.

    Unlike `torch.export.load`, this needs neither the weights nor the classes of the arguments.
    """
    with private_names():
        from torch._export.serde import schema
        from torch._export.serde.serialize import GraphModuleDeserializer, _dict_to_dataclass
        from torch.utils._sympy.numbers import int_oo
        from torch.utils._sympy.value_ranges import ValueRanges

    ranges = {
        size: ValueRanges(
            -int_oo if ends["min_val"] is None else ends["min_val"],
            int_oo if ends["max_val"] is None else ends["max_val"],
        )
        for size, ends in model["range_constraints"].items()
    }
    data = model["graph_module"] | {"module_call_graph": []}
    saved = _dict_to_dataclass(schema.GraphModule, data)
    result = GraphModuleDeserializer().deserialize(saved, {}, {}, None, ranges)
    return result.graph_module, result.signature
