"""Constants, dataclasses and their instances, for Hypothesis."""

import dataclasses
import enum
import itertools
import sys

import torch
from hypothesis import strategies as st

import exportkit as ek


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


structural = st.sampled_from(
    [
        *[None, Mode.FAST, Mode.EXACT, Level.LOW, Access.READ, Access(3), Access(0)],
        *[torch.float32, torch.int64, torch.device("cpu"), torch.device("cuda:1")],
        *[torch.strided, torch.channels_last],
    ]
)
near_equal = st.sampled_from([0, 1, True, False, 0.0, -0.0, 1.0, "1", torch.Size([1]), (1,), [1]])
constants = st.recursive(
    structural | near_equal | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=2)
    ),
    max_leaves=4,
)
tensors = st.integers(1, 3).map(torch.randn)
_NAMES = ["x", "x_mask", "values", "instance", "cls", "größe", "_hidden"]
_numbers = itertools.count()


def exact(value):
    """A description of a value that is equal only for the same types and the same contents."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return type(value), [exact(getattr(value, name)) for name in names]
    if isinstance(value, tuple | list):
        return type(value), [exact(item) for item in value]
    if isinstance(value, dict):
        return type(value), [exact(item) for item in value.items()]
    return type(value), value.tolist() if isinstance(value, torch.Tensor) else repr(value)


def _never(self, *args):
    raise AssertionError("__post_init__ ran")


@st.composite
def instances(draw, depth=1):
    """An instance of a new registered class, and its leaves by path, in order."""
    names = draw(st.lists(st.sampled_from(_NAMES), unique=True, max_size=4))
    static = [name for name in names if draw(st.integers(0, 3)) == 3]
    cls = ek.register_dataclass(_dataclass(draw, names), static=static)
    instance, leaves = object.__new__(cls), {}
    for name in names:
        value, inner = (draw(constants), {}) if name in static else _value(draw, depth)
        object.__setattr__(instance, name, value)
        leaves |= {f".{name}{path}": leaf for path, leaf in inner.items()}
    return instance, leaves


def _dataclass(draw, names):
    options = {option: draw(st.booleans()) for option in ("frozen", "slots", "kw_only", "eq")}
    fields = [(name, object, dataclasses.field(init=draw(st.booleans()))) for name in names]
    inherited = draw(st.integers(0, len(fields)))
    base = dataclasses.make_dataclass("Base", fields[:inherited], **options)
    cls = dataclasses.make_dataclass(
        f"Generated{next(_numbers)}",
        fields[inherited:],
        bases=(base,),
        namespace={"__post_init__": _never},
        **options,
    )
    cls.__module__ = __name__
    setattr(sys.modules[__name__], cls.__name__, cls)  # For pickle.
    return cls


def _value(draw, depth):
    kind = draw(st.sampled_from(["tensor", "structural", "int", "list", "dict", "dataclass"]))
    if kind == "structural":
        return draw(structural), {}
    if kind == "dataclass" and depth:
        return draw(instances(depth - 1))
    leaf = draw(st.integers(2, 9) if kind == "int" else tensors)
    nested = {"list": ([leaf], {"[0]": leaf}), "dict": ({"k": leaf}, {"['k']": leaf})}
    return nested.get(kind, (leaf, {"": leaf}))
