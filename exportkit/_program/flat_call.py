"""Tracing a call under a signature that has one plain parameter for each argument.

torch mishandles `**kwargs`: 2.13 takes no `dynamic_shapes` for them, and later versions write
guards that `module()` cannot evaluate. And `module()` is Python source, in which a keyword such as
`"class"` cannot be a parameter.
"""

from __future__ import annotations

import contextlib
import functools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from exportkit._pytree.signatures import POSITIONAL, is_parameter_name, names_of_kind


@dataclass(frozen=True)
class FlatCall:
    """A name for each argument of one call.

    Attributes:
        positional: The names of the positional arguments.
        keywords: The model's keyword -> the program's, which differs only if it is no valid name.
    """

    positional: list[str]
    keywords: dict[str, str]

    @classmethod
    def of(cls, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FlatCall:
        wanted = names_of_kind(signature, *POSITIONAL)[: len(args)]
        for rest in names_of_kind(signature, Parameter.VAR_POSITIONAL):
            wanted += [f"{rest}_{index}" for index in range(len(args) - len(wanted))]
        taken = {key for key in kwargs if _valid(key) == key}
        keywords = {key: key if _valid(key) == key else _claim(key, taken) for key in kwargs}
        return cls([_claim(name, taken) for name in wanted], keywords)

    def rename(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {self.keywords.get(key, key): value for key, value in kwargs.items()}

    def spread(self, signature: Signature, arguments: dict[str, Any]) -> dict[str, Any]:
        """Values keyed by the parameters of the model's `signature`, keyed by these names."""
        args, kwargs = [], {}
        for name, value in arguments.items():
            kind = signature.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                args.extend(value)
            elif kind is Parameter.VAR_KEYWORD:
                kwargs.update(value)
            elif name in self.keywords and kind is not Parameter.POSITIONAL_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
        return {**dict(zip(self.positional, args, strict=True)), **self.rename(kwargs)}

    @contextlib.contextmanager
    def presented_by(self, model: torch.nn.Module) -> Iterator[None]:
        """Give `model.forward` these parameters for a while. A wrapper would rename its weights."""
        original, own = model.forward, vars(model).get("forward")
        model_keyword = {name: key for key, name in self.keywords.items()}

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **{model_keyword.get(k, k): v for k, v in kwargs.items()})

        names = [*self.positional, *self.keywords.values()]
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(forward)["__signature__"] = Signature(parameters)
        vars(model)["forward"] = forward
        try:
            yield
        finally:
            del vars(model)["forward"]
            if own is not None:
                vars(model)["forward"] = own


def _valid(name: str) -> str:
    """`name` if it can be a parameter of a method, else one like it that can."""
    name = unicodedata.normalize("NFKC", name)
    if not name.isidentifier():
        name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return name if is_parameter_name(name) and name != "self" else f"{name}_"


def _claim(wanted: str, taken: set[str]) -> str:
    name = _valid(wanted)
    while name in taken:
        name += "_"
    taken.add(name)
    return name
