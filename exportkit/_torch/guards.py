"""The guards of a program: conditions on its input sizes, kept as Python source."""

from collections.abc import Iterable

from torch.export import ExportedProgram


def guards_of(program: ExportedProgram) -> list[str]:
    return list(program._guards_code)


def set_guards_(program: ExportedProgram, guards: Iterable[str]) -> None:
    program._guards_code = list(guards)


def flat_input_path(index: int) -> str:
    """How the guards of a strict export name the user input at this place in the graph."""
    return f"L['flat_args'][{index}]"
