"""The names of a program's arguments, and renaming those that `module()` cannot have.

`program.module()` is generated Python with a parameter for each argument. The program's guards,
which are conditions on its inputs in Python source, refer to the arguments by name too.
"""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Callable, Sequence, Set
from typing import Any

from torch.export import ExportedProgram

from exportkit._graph.names import Namespace
from exportkit._graph.types.recorded import forget_inputs_
from exportkit._program.dims import record_dim_names_
from exportkit._program.signature import root_call
from exportkit._pytree.signatures import is_parameter_name
from exportkit._torch.programs import guards_of, set_guards_
from exportkit._torch.spellings import MODULE_GLOBALS, argument_readings
from exportkit._torch.trees.nodes import leaf_paths, with_keywords

# A subscript with a number or a string, as `repr` writes them.
_KEY = r"""\[(?:\d+|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]"""


def argument_names(program: ExportedProgram) -> list[str]:
    """The names of the positional arguments, and then of the keyword arguments."""
    call = root_call(program)
    count = call.in_spec.child(0).num_children
    positional = call.forward_arg_names or [f"arg_{index}" for index in range(count)]
    return [*positional[:count], *call.in_spec.child(1).context]


def input_paths(program: ExportedProgram) -> list[tuple[str, tuple[Any, ...]]]:
    """For each user input in order, the name of its argument and its pytree path inside it."""
    positional, by_keyword = program.call_spec.in_spec.children()
    children = [*positional.children(), *by_keyword.children()]
    named = zip(argument_names(program), children, strict=True)
    return [(name, path) for name, child in named for path in leaf_paths(child)]


def guards_by_argument(program: ExportedProgram, names: Sequence[str] = ()) -> list[str]:
    """The program's guards with each argument written as `L['name']`, however torch wrote it.

    `names` are new names for the arguments, in the order of `argument_names`.
    """
    own = argument_names(program)
    count = program.call_spec.in_spec.child(0).num_children
    renamed = dict(zip(own, names or own, strict=True))

    def respell(path: re.Match[str]) -> str:
        keys = re.findall(_KEY, path[0])
        steps = [ast.literal_eval(key)[0] for key in keys]
        readings = (each for each in argument_readings(steps, own[:count]) if each[0] in renamed)
        name, length = next(readings, (None, 0))
        return path[0] if name is None else f"L[{renamed[name]!r}]{''.join(keys[length:])}"

    return [re.sub(rf"\bL(?:{_KEY})+", respell, guard) for guard in guards_of(program)]


def is_argument_name(name: str) -> bool:
    """Whether `module()` can have an argument of this name.

    The name must work in lower case too, as `run_decompositions()` names a placeholder that way.
    The code of a given graph may read more globals, which `repair_arguments_` also avoids.
    """
    return all(is_parameter_name(n) and n not in MODULE_GLOBALS for n in (name, name.lower()))


def repair_arguments_(program: ExportedProgram, wanted: Sequence[str] = ()) -> None:
    """Rename the arguments that `module()` cannot have, wherever the program mentions them.

    Args:
        wanted: A name for each argument, to use in place of the one that it was traced under.
    """
    old = argument_names(program)
    new = with_substitutes(wanted or old, MODULE_GLOBALS | _globals_read(program), str.lower)
    if new == old:
        return
    set_guards_(program, guards_by_argument(program, new))
    call = root_call(program)
    count = call.in_spec.child(0).num_children
    keywords = dict(zip(old[count:], new[count:], strict=True))
    call.in_spec = with_keywords(call.in_spec, new[count:])
    call.forward_arg_names = new
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        program.example_inputs = args, {keywords[name]: value for name, value in kwargs.items()}
    record_dim_names_(program)
    forget_inputs_(program.graph_module)


def with_substitutes(
    names: Sequence[str], reserved: Set[str], suggest: Callable[[str], str]
) -> list[str]:
    """The names, with a fresh one in place of each that `module()` cannot have or that is repeated.

    Args:
        reserved: Globals of the generated code, which an argument must not hide.
        suggest: Gives the text from which the substitute for a name is made.
    """
    kept = {
        name: index
        for index, name in enumerate(names)
        if is_argument_name(name) and reserved.isdisjoint({name, name.lower()})
    }
    namespace = Namespace({*kept, *reserved})
    return [
        name if kept.get(name) == index else namespace.claim(suggest(name))
        for index, name in enumerate(names)
    ]


def _globals_read(program: ExportedProgram) -> set[str]:
    instructions = dis.get_instructions(program.graph_module.forward)
    return {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
