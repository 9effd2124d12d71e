"""What an ignored field holds while a model is traced.

The field may differ from call to call, so a program must not depend on it. With None or with the
example's value there, a model that used the field would be traced wrongly, and without an error.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from exportkit._errors import UnsupportedTypeError

MARK = "<ignored field "

_standing_in = threading.local()
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHER_USES = "bool int float index len iter contains getitem neg abs invert round"
_COMPARISONS = "eq ne lt le gt ge hash"
_USES = [
    *_OTHER_USES.split(),
    *_COMPARISONS.split(),
    *(side + name for name in _OPERATORS.split() for side in ("", "r")),
]


@contextmanager
def standing_in() -> Iterator[None]:
    """Give stand-ins to the instances that this thread rebuilds, so a model can run on them."""
    before, _standing_in.is_on = wants_stand_ins(), True
    try:
        yield
    finally:
        _standing_in.is_on = before


def wants_stand_ins() -> bool:
    return getattr(_standing_in, "is_on", False)


class Ignored:
    """The stand-in for an ignored field. Any use of its value raises.

    A model may still pass it on, print it, or call it as it would call a logger.
    """

    def __init__(self, field: str) -> None:
        self._exportkit_field = field

    def __repr__(self) -> str:
        return f"{MARK}{self._exportkit_field}>"

    def __str__(self) -> str:
        return _IgnoredText(repr(self))

    def __format__(self, spec: str) -> str:
        return str(self)

    def __getattr__(self, name: str) -> Ignored:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Ignored:
        if any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())):
            refuse_use(self)  # The real function might write to the tensor.
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        flat = (x for each in given for x in (each if isinstance(each, list | tuple) else [each]))
        refuse_use(next(each for each in flat if isinstance(each, cls)))


class _IgnoredText(str):
    def __eq__(self, other: object) -> NoReturn:
        refuse_text(self)

    def __ne__(self, other: object) -> NoReturn:
        refuse_text(self)

    __hash__ = str.__hash__


def refuse_text(text: str) -> NoReturn:
    """Refuse a string that has `MARK` in it, and so was made from an ignored field."""
    refuse_use(Ignored(text.partition(MARK)[2].partition(">")[0]))


def refuse_use(value: Ignored, *operands: Any) -> NoReturn:
    # It is a `TypeError` too, since Dynamo catches that when it tries to hash a value.
    raise UnsupportedTypeError(
        f"the model uses {value._exportkit_field}, but that field is ignored, so a program cannot "
        "depend on it; take it out of ignore=, or name it in static="
    )


for _name in _USES:
    setattr(Ignored, f"__{_name}__", refuse_use)
