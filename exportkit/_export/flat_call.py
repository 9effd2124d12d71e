"""Tracing a call under a signature that has one plain parameter for each argument.

torch mishandles `**kwargs`: 2.13 takes no `dynamic_shapes` for them, and later versions write
guards that `module()` cannot evaluate. And it puts each name into Python source, in lower case
too, which fails for `"a.b"` and for `In`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from exportkit._graph.names import Namespace
from exportkit._program.arguments import is_workable
from exportkit._pytree.signatures import POSITIONAL, names_of_kind
from exportkit._torch.spellings import OPERAND_GLOBALS


@dataclass(frozen=True)
class FlatCall:
    """A name for each argument of one call.

    Attributes:
        wanted: What the model calls each argument, the positional ones first.
        positional: The names that the positional arguments are traced under.
        keywords: The model's keyword -> the name that it is traced under.
        is_needed: Whether torch would go wrong with the model's own signature.
    """

    wanted: list[str]
    positional: list[str]
    keywords: dict[str, str]
    is_needed: bool

    @classmethod
    def of(cls, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FlatCall:
        wanted = names_of_kind(signature, *POSITIONAL)[: len(args)]
        for rest in names_of_kind(signature, Parameter.VAR_POSITIONAL):
            wanted += [f"{rest}_{index}" for index in range(len(args) - len(wanted))]
        wanted += kwargs
        kept = {name: index for index, name in enumerate(wanted) if _is_traceable(name)}
        namespace = Namespace(kept)
        names = [
            name if kept.get(name) == index else namespace.claim(f"arg_{name}")
            for index, name in enumerate(wanted)
        ]
        declared = names_of_kind(signature, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        is_needed = names != wanted or not kwargs.keys() <= set(declared)
        keywords = dict(zip(kwargs, names[len(args) :], strict=True))
        return cls(wanted, names[: len(args)], keywords, is_needed)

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


def _is_traceable(name: str) -> bool:
    return is_workable(name) and name.lower() not in OPERAND_GLOBALS
