"""A program that has let go of its weights."""

from __future__ import annotations

from typing import Any, NoReturn

from torch.export import ExportedProgram

from exportkit._errors import GraphError


class _Released(dict[str, Any]):
    """Stands for `state_dict` or `constants`, and raises when anything is looked up in it."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise GraphError(
            "this program let go of its weights in freeze(..., release_weights=True). Use the "
            "frozen program, or export the model again."
        )

    __getitem__ = __contains__ = __iter__ = get = keys = values = items = _refuse


def release_weights_(program: ExportedProgram) -> None:
    """Drop the program's references to its state. Other holders of the dictionaries keep theirs."""
    program._state_dict = _Released()
    program._constants = _Released()
