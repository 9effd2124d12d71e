"""Reading the text of torch's errors and run-time assertions."""

from __future__ import annotations

import re
from enum import Enum


class StopCause(Enum):
    """Why a trace stopped. A value lists the texts that show it, and the first member wins."""

    VALUE_LEAVES_TORCH = (
        *("numpy", "data pointer"),
        *("DataDependentOutputException", "DynamicOutputShapeException"),
    )
    NO_FAKE_KERNEL = ("no fake impl", "running with fake tensors")
    NO_REAL_VALUE = ("data-dependent", "Data-dependent")
    BAD_CONTROL_FLOW_BODY = ("UncapturedHigherOrderOpError",)
    BAD_OUTPUT_TYPE = ("pytree",)
    OP_READS_VALUES = ("PendingUnbackedSymbolNotFound",)
    MODULE_MOVED = ("Couldn't swap",)
    LAZY_LAYER = ("uninitialized parameter",)
    NUMBER_AS_KEY = ("non-nested SymInt",)
    NAN_TESTED = ("NaN comparison",)
    VALUE_FORMATTED = ("__format__",)
    LEAKED_FAKE_TENSOR = ("fake tensor in the exported program",)
    FALSE_CHECK = ("FalseCheckError",)


def stop_cause(error: BaseException) -> StopCause | None:
    """The cause that an error's type and message point to, or None if it is not a known one."""
    text = f"{type(error).__name__}: {error}"
    return next((cause for cause in StopCause if any(sign in text for sign in cause.value)), None)


def data_symbols_in(message: str) -> list[str]:
    """The names of the data-dependent integers and floats in the message of an assertion."""
    return re.findall(r"\b(?:u|zuf)\d+\b", message)
