"""The names that pickles use. This module's path and its functions' names must never change.

A pickle names each class by its module, which would fix our layout for good. So a class that may
be pickled is marked `@stored`, and a pickle of it holds only its key in `_HOMES`. To move or rename
such a class, change its entry there and keep the key.
"""

from __future__ import annotations

import copyreg
import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

# The key in pickles -> where the class or function is defined today.
_HOMES = {
    "Violation": "_errors.Violation",
    "GraphTypeError": "_errors.GraphTypeError",
    "InputIndexError": "_errors.InputIndexError",
    "InputTypeError": "_errors.InputTypeError",
    "RegistrationTypeError": "_errors.RegistrationTypeError",
    "UnsupportedTypeError": "_errors.UnsupportedTypeError",
    "UnsupportedValueError": "_errors.UnsupportedValueError",
    "UnknownResultError": "_errors.UnknownResultError",
    "Layout": "_formats.layout.Layout",
    "decode": "_formats.constants.decode",
    "example": "_pytree.unpickling.rebuild_example",
    "Op": "_symbolic.expressions.Op",
    "Condition": "_symbolic.expressions.Condition",
    "DimRange": "_symbolic.intervals.DimRange",
    "_unpickle_part": "_graph.edit.split.unpickle_part",
    "InputContract": "_contract.contract.InputContract",
    "Spec": "_contract.spec.Spec",
    "Argument": "_contract.spec.NamedArgument",
    "Container": "_contract.spec.ContainerNode",
    "Tensor": "_contract.spec.TensorLeaf",
    "Number": "_contract.spec.NumberLeaf",
    "Constant": "_contract.spec.ConstantLeaf",
    "Object": "_contract.spec.ObjectLeaf",
    "Unsaved": "_contract.spec.Unsaved",
    "Dim": "_contract.spec.Dimension",
    "Shorthand": "_contract.spec.Shorthand",
    "Alias": "_contract.spec.Alias",
    "ElementLimit": "_contract.spec.ElementLimit",
    "Stretch": "_contract.spec.Stretch",
    "TensorSpec": "_contract.views.TensorSpec",
    "NumberSpec": "_contract.views.NumberSpec",
    "ConstantSpec": "_contract.views.ConstantSpec",
    "ObjectSpec": "_contract.views.ObjectSpec",
    "Change": "_contract.diff.result.Change",
    "ContractDiff": "_contract.diff.result.ContractDiff",
    "CheckedModule": "_runtime.module.CheckedModule",
    "_Parts": "_runtime.module._Parts",
    "Layer": "_runtime.layers.Layer",
    "Runner": "_runtime.runner.Runner",
    "UnsupportedOp": "_partition.parts.result.UnsupportedOp",
    "Mismatch": "_verify.result.Mismatch",
    "VerifyResult": "_verify.result.VerifyResult",
    "MinifyResult": "_minify.result.MinifyResult",
    "Conditions": "_minify.repro.write.Conditions",
    "RaisesSameError": "_minify.predicates.api.RaisesSameError",
    "DiffersFromEager": "_minify.predicates.api.DiffersFromEager",
    "Failure": "_minify.predicates.errors.ErrorGist",
    "Symptom": "_minify.predicates.symptoms.Symptom",
    "Tolerance": "_tensors.compare.Tolerance",
    "Comparison": "_compare.result.Comparison",
    "ComparisonRow": "_compare.result.ComparisonRow",
    "Summary": "_summarize.result.Summary",
    "ModuleSummary": "_summarize.result.ModuleSummary",
    "Frame": "_draft.result.Frame",
    "Finding": "_draft.result.Finding",
    "DraftResult": "_draft.result.DraftResult",
}
_KEYS = {f"exportkit.{home}": key for key, home in _HOMES.items()}

# The modules that the first release's pickles name, and their packages. None exists any more.
_FORMER_MODULES = (
    *("_pytree.constants", "_pytree.layout", "_graph.split", "_inputs", "_inputs.contract"),
    *("_inputs.spec", "_inputs.expressions", "_inputs.views", "_inputs.module", "_inputs.runner"),
    *("_debug", "_debug.verify", "_debug.verify.result", "_debug.draft", "_debug.draft.result"),
    *("_debug.compare", "_debug.minify", "_debug.minify.errors", "_debug.minify.predicates"),
    *("_debug.minify.repro", "_debug.minify.result"),
)


def stored(cls: _Class) -> _Class:
    """Make the instances of a class pickle under its key. Those of a subclass pickle as usual."""
    key = _KEYS[f"{cls.__module__}.{cls.__name__}"]
    usual: Any = cls.__reduce_ex__

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        if type(self) is not cls:
            return usual(self, protocol)
        make, args, *state = usual(self, max(protocol, 2))
        if make is vars(copyreg)["__newobj__"]:
            return new, (key, *args[1:]), *state
        return call, (key, *args), *state

    cls.__reduce_ex__ = __reduce_ex__  # type: ignore[assignment]
    return cls


def new(key: str, *args: Any) -> Any:
    """An instance of the class with this key, made without `__init__`."""
    cls = _find(key)
    return cls.__new__(cls, *args)


def call(key: str, *args: Any) -> Any:
    """The result of calling the class or function with this key."""
    return _find(key)(*args)


def example(*args: Any) -> Any:
    """An instance of a registered class, from the example inputs of a saved program."""
    return _find("example")(*args)


def add_former_modules_() -> None:
    """Let pickle import the former modules. Each finds a name only when it is asked for it."""
    for path in _FORMER_MODULES:
        module = sys.modules[f"exportkit.{path}"] = ModuleType(f"exportkit.{path}")
        vars(module).update(__getattr__=_find, __path__=[])


@cache
def _find(key: str) -> Any:
    if key not in _HOMES:
        raise AttributeError(f"this exportkit has no {key}; a newer one may have made the pickle")
    module, _, name = _HOMES[key].rpartition(".")
    return getattr(import_module(f"exportkit.{module}"), name)
