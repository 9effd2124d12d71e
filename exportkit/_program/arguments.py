"""The names of a program's arguments, which become the parameters of `module().forward`."""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence

from torch.export import ExportedProgram

from exportkit._graph.names import Namespace
from exportkit._graph.values import forget_inputs_
from exportkit._program.dims import record_dim_names_
from exportkit._pytree.signatures import is_parameter_name
from exportkit._torch.guards import guards_of, set_guards_
from exportkit._torch.pytree import pytree

# What the code of `module()` reads, beside what the code of the graph itself does.
_UNLIFTED_GLOBALS = {"self", "torch", "pytree", "fx_pytree", "getattr"}


def argument_names(program: ExportedProgram) -> list[str]:
    """The names of the positional arguments, and then of the keyword arguments."""
    call = program.module_call_graph[0].signature
    assert call is not None
    count = call.in_spec.child(0).num_children
    positional = call.forward_arg_names or [f"arg_{index}" for index in range(count)]
    return [*positional[:count], *call.in_spec.child(1).context]


def is_workable(name: str) -> bool:
    """Whether `module()` can have an argument of this name, if its graph reads no such global.

    `run_decompositions()` names a placeholder after each argument, in lower case.
    """
    return all(is_parameter_name(n) and n not in _UNLIFTED_GLOBALS for n in (name, name.lower()))


def repair_arguments_(program: ExportedProgram, wanted: Sequence[str] = ()) -> None:
    """Rename the arguments that `module()` cannot have, wherever the program mentions them.

    With `wanted`, start from those names instead of the program's own.
    """
    old = argument_names(program)
    new = _workable(wanted or old, _UNLIFTED_GLOBALS | _globals_read(program))
    if new == old:
        return
    call = program.module_call_graph[0].signature
    assert call is not None
    count = call.in_spec.child(0).num_children
    keywords = dict(zip(old[count:], new[count:], strict=True))
    positional, by_keyword = call.in_spec.children()
    by_keyword = pytree.TreeSpec(dict, new[count:], by_keyword.children())
    call.in_spec = pytree.TreeSpec(tuple, None, [positional, by_keyword])
    call.forward_arg_names = new
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        program.example_inputs = args, {keywords[name]: value for name, value in kwargs.items()}
    set_guards_(program, [_respelled(guard, old, new) for guard in guards_of(program)])
    record_dim_names_(program)
    forget_inputs_(program.graph_module)


def _respelled(guard: str, old: list[str], new: list[str]) -> str:
    # A member of `**kwargs` is spelled with that parameter, which is no argument, in front.
    renamed = dict(zip(map(repr, old), new, strict=True))
    argument = "|".join(map(re.escape, renamed))
    path = rf"\bL(?:\['\w+'\])??\[({argument})\]"
    return re.sub(path, lambda match: f"L[{renamed[match[1]]!r}]", guard)


def _workable(names: Sequence[str], shadowed: set[str]) -> list[str]:
    """The names, with a substitute for each that is no identifier, is repeated or would shadow."""
    kept = {
        name: index
        for index, name in enumerate(names)
        if is_workable(name) and shadowed.isdisjoint({name, name.lower()})
    }
    namespace = Namespace({*kept, *shadowed})
    return [
        name if kept.get(name) == index else namespace.claim(name.lower())
        for index, name in enumerate(names)
    ]


def _globals_read(program: ExportedProgram) -> set[str]:
    instructions = dis.get_instructions(program.graph_module.forward)
    return {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
