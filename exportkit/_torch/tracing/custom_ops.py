"""One call of an op in a trace with real values, and what torch knows about the op."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from exportkit._torch import private_names
from exportkit._torch.tracing.real_values import as_sympy, eager, example_value
from exportkit._torch.versions import is_at_least

with private_names():
    from torch._library.custom_ops import OPDEFS
    from torch._library.fake_impl import allocate_size
    from torch._library.simple_registry import singleton
    from torch._library.utils import Kernel, has_fake_kernel

_Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class OpCall:
    """A call with its fake and its real arguments, and the result of its real kernel."""

    op: Any
    mode: Any
    fake: _Arguments
    real: _Arguments
    result: Any

    @property
    def name(self) -> str:
        """The name that `torch.library` takes, such as `mylib::scale`."""
        return str(self.op.name())

    @property
    def has_fake_kernel(self) -> bool:
        return has_fake_kernel(self.op)

    @property
    def has_python_kernel(self) -> bool:
        stem = self.name.replace("::", "/")
        keys = ("CPU", "CompositeExplicitAutograd", "")
        return any(f"{stem}/{key}" in torch.library._impls for key in keys)

    def parameters(self) -> str:
        """The parameters of a Python kernel. It needs the defaults: torch does not pass those."""
        parts: list[str] = []
        for parameter in self.op._schema.arguments:
            if parameter.kwarg_only and "*" not in parts:
                parts.append("*")
            default = f"={_default(parameter)!r}" if parameter.has_default_value() else ""
            parts.append(_identifier(parameter.name) + default)
        return ", ".join(parts)

    def by_name(self, arguments: _Arguments) -> dict[str, Any]:
        """The value of every parameter, given `self.fake` or `self.real`."""
        args, kwargs = arguments
        return {
            _identifier(p.name): args[i] if i < len(args) else kwargs.get(p.name, _default(p))
            for i, p in enumerate(self.op._schema.arguments)
        }

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Call the real kernel with arguments in the form that `by_name` gives."""
        pairs = list(zip(self.op._schema.arguments, arguments.values(), strict=True))
        args = [value for parameter, value in pairs if not parameter.kwarg_only]
        with eager():
            return self.op(*args, **{p.name: value for p, value in pairs if p.kwarg_only})

    def example(self, number: Any) -> Any:
        """The value on the example of a traced number, or None if it is still unknown."""
        value = example_value(self.mode.shape_env, as_sympy(number))
        return None if value.free_symbols else value

    def new_size(self) -> torch.SymInt:
        """A size that is known only when the program runs."""
        size: torch.SymInt = allocate_size(self.mode.shape_env)
        return size

    def new_int(self) -> torch.SymInt:
        """An integer of either sign that is known only when the program runs."""
        number: torch.SymInt = self.mode.shape_env.create_unbacked_symint()
        return number

    def new_tensor(self, shape: Sequence[Any], like: torch.Tensor) -> torch.Tensor:
        """A fake tensor with the dtype, device and memory order of a real one."""
        with eager():
            order = like.dim_order()
        with self.mode:
            return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)

    def assert_equal(self, size: torch.SymInt, expected: Any) -> None:
        """Go on tracing as if `size` is `expected`, and have the program check that it is."""
        torch._check(size == expected)

    def forget_new_sizes(self) -> None:
        """Drop the data-dependent sizes made by a fake kernel whose result is not used."""
        self.mode.shape_env.pending_fresh_unbacked_symbols.clear()


def fake_kernel_decorator(name: str, *, replaces: bool) -> str:
    """The source of the decorator that gives an op a fake kernel, or a new one if `replaces`."""
    # Before torch 2.13, a second kernel is refused unless this is asked for.
    option = ", allow_override=True" if replaces and not is_at_least("2.13") else ""
    return f'@torch.library.register_fake("{name}"{option})'


def python_kernels_of(name: str) -> tuple[CodeType | None, CodeType | None]:
    """The function that `custom_op` made an op of, and its fake kernel, where there are such."""
    if definition := OPDEFS.get(name):
        functions = definition._init_fn, definition._abstract_fn
    else:
        functions = None, getattr(singleton.find(name).fake_impl.kernel, "func", None)
    real, fake = (getattr(each and inspect.unwrap(each), "__code__", None) for each in functions)
    return real, fake


@contextmanager
def with_fake_kernel(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Have traces in this block use `function` as the fake kernel of an op."""
    kernels, kernel = singleton.find(name).fake_impl.kernels, Kernel(function, "a draft's patch")
    kernels.append(kernel)
    try:
        yield
    finally:
        kernels.remove(kernel)


def _identifier(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name == "torch" else name


def _default(parameter: Any) -> Any:
    return parameter.default_value if parameter.has_default_value() else None
