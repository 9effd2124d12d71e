"""Tracing a call under a flat signature, which has one plain parameter for each argument.

torch mishandles `**kwargs`: 2.13 takes no `dynamic_shapes` for them, and later versions write
guards that `module()` cannot evaluate. It also puts the name of each argument into Python source,
as it is and in lower case, which fails for `"a.b"` and for `In`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from exportkit._program.arguments import with_substitutes
from exportkit._pytree.signatures import names_by_position, names_of_kind
from exportkit._torch.spellings import OPERAND_GLOBALS


@dataclass(frozen=True)
class FlatCall:
    """The name under which each argument of one call is traced.

    Attributes:
        model_names: The model's name for each argument, the positional ones first.
        positional: The names that the positional arguments are traced under.
        keywords: For each keyword of the call, the name that it is traced under.
        is_needed: Whether torch would go wrong with the model's own signature.
    """

    model_names: list[str]
    positional: list[str]
    keywords: dict[str, str]
    is_needed: bool

    @classmethod
    def of(cls, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FlatCall:
        model_names = [*names_by_position(signature, len(args)), *kwargs]
        names = with_substitutes(model_names, OPERAND_GLOBALS, "arg_{}".format)
        declared = names_of_kind(signature, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        is_needed = names != model_names or not kwargs.keys() <= set(declared)
        keywords = dict(zip(kwargs, names[len(args) :], strict=True))
        return cls(model_names, names[: len(args)], keywords, is_needed)

    def rename(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {self.keywords.get(key, key): value for key, value in kwargs.items()}

    def flatten(self, signature: Signature, arguments: dict[str, Any]) -> dict[str, Any]:
        """Take a value for each parameter of `signature`, and key them by the traced names.

        The values for `*args` and `**kwargs` are unpacked into their members.
        """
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
        """Give `model.forward` the flat signature until the block ends.

        Wrapping the model in another module would put a prefix on the names of its weights.
        """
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
