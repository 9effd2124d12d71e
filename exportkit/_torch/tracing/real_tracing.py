"""A non-strict export in which each op also runs on real values, watched by an observer.

torch has no hook for this. So the trace gets subclasses of torch's fake mode and shape environment,
which override some private methods.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol, TypeVar
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files
from torch.overrides import BaseTorchFunctionMode

from exportkit._torch import private_names
from exportkit._torch.shapes.symbols import DATA_VALUES, data_values, input_values
from exportkit._torch.tracing.control_flow import forget_compiled_bodies
from exportkit._torch.tracing.custom_ops import OpCall
from exportkit._torch.tracing.real_values import NoValueError, RealValues, eager, example_value
from exportkit._torch.trees.pytree import pytree

with private_names():
    from torch._export import non_strict_utils
    from torch._export.utils import _compiling_state_context
    from torch._library.utils import is_builtin
    from torch._ops import HigherOrderOperator, OpOverload
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import _MakefxTracer

    _TRACE_A_GRAPH = _MakefxTracer._trace_inner.__code__
    _is_python_assert = ShapeEnv._is_python_assert

_Method = TypeVar("_Method", bound=Callable[..., Any])

# torch starts an assertion's message with this when it took the condition from a real value.
_ASSUMPTION_PREFIX = "propagate_real_tensors: "
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class FalseCheckError(Exception):
    """A condition that the program would assert is false on the example."""


class Observer(Protocol):
    """Is told of each event of a trace, while the model's frames are still on the stack."""

    def started(self, env: ShapeEnv) -> None:
        """torch has accepted the call, and will trace in `env`."""

    def created(self, number: sympy.Basic, axis: int | None) -> None:
        """An op gave a data-dependent number, or a tensor with such a size on `axis`."""

    def assumed(self, condition: sympy.Basic) -> None:
        """A condition on data was taken to hold because it does on the example."""

    def guarded(self, condition: sympy.Basic) -> None:
        """The code relies on a condition on the sizes of the inputs."""

    def failed(self, error: Exception) -> None:
        """An op raised on its real arguments."""

    def custom_op(self, call: OpCall, fake_kernel: Callable[[], Any]) -> Any:
        """A custom op ran for real. Returns the fake result to go on with."""


@contextmanager
def tracing_with_real_values(observer: Observer) -> Iterator[None]:
    """Make the `torch.export.export` in this block report to `observer`.

    Afterwards the fake mode and shape environment in the program are plain ones, with no values.
    """
    modes: list[_RealValueMode] = []

    def make_mode(**options: Any) -> FakeTensorMode:
        if modes:  # The model itself exports something.
            return FakeTensorMode(**options)
        modes.append(_RealValueMode(observer, **options))
        return modes[0]

    forget_compiled_bodies()
    try:
        with mock.patch.object(non_strict_utils, "FakeTensorMode", make_mode):
            yield
    finally:
        for mode in modes:
            mode.retire()
        forget_compiled_bodies()


@contextmanager
def as_if_exporting() -> Iterator[None]:
    """Make eager code take the paths that it takes under export."""
    with _compiling_state_context(), BaseTorchFunctionMode():  # A mode turns off fused layers.
        yield


def is_op_boundary(frame: FrameType) -> bool:
    """Whether this frame dispatches an op, so that the frames it calls are inside that op."""
    return frame.f_code is _RealValueMode.dispatch.__code__


def _overrides(base: type) -> Callable[[_Method], _Method]:
    """Mark an override. If torch renames the method, importing this module fails and says so."""

    def check(method: _Method) -> _Method:
        with private_names():
            getattr(base, method.__name__)
        return method

    return check


class _ObservedEnv(ShapeEnv):
    """Tells the observer of each guard on sizes and each assumption about data."""

    observer: Observer

    @_overrides(ShapeEnv)
    def guard_or_defer_runtime_assert(  # type: ignore[override]
        self, orig_expr: Any, msg: str, fx_node: Any = None
    ) -> bool:
        is_on_data = not orig_expr.free_symbols <= input_values(self).keys()
        if is_on_data and example_value(self, orig_expr) is sympy.false and not _in_subgraph():
            raise FalseCheckError("a condition that this line checks is false on the example")
        # A Python `assert` is no problem: a plain export also makes it a run-time assertion.
        if msg.startswith(_ASSUMPTION_PREFIX) and not _is_python_assert(self):
            self.observer.assumed(orig_expr)
        holds = bool(super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node))
        if is_on_data:
            self._file_checks_of_floats()
        return holds

    def _file_checks_of_floats(self) -> None:
        """Move each check of a float from data to the list of checks of that float.

        torch 2.10 to 2.12 put it among the checks of the inputs, and fail when they solve those.
        """
        checks = self.deferred_runtime_asserts
        for check in list(checks.get(None, ())):
            if floats := check.expr.free_symbols - input_values(self).keys():
                checks[None].remove(check)
                newest = max(floats, key=lambda symbol: (len(symbol.name), symbol.name))
                checks.setdefault(newest, []).append(check)

    @_overrides(ShapeEnv)
    def _log_guard(self, prefix: str, g: Any, forcing_spec: bool) -> None:
        if prefix == "eval":
            self.observer.guarded(g)
        super()._log_guard(prefix, g, forcing_spec)

    @_overrides(ShapeEnv)
    def _log_real_tensor_propagation(self, orig_expr: Any, unsound_result: Any) -> None:
        """Leave out torch's warning about an assumption, because the observer reports it."""

    @_overrides(ShapeEnv)
    def _get_user_frame(self) -> FrameType | None:
        """Skip this module's frames as well as torch's, so that torch finds the model's line."""
        frame = inspect.currentframe()
        while frame and (
            frame.f_globals is globals() or frame.f_code.co_filename in uninteresting_files()
        ):
            frame = frame.f_back
        return frame


class _RealValueMode(FakeTensorMode):
    """Runs each op twice: on the real values, and then on the fake ones."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer, *, shape_env: Any, **options: Any) -> None:
        super().__init__(shape_env=shape_env, **options)
        shape_env.__class__ = _ObservedEnv
        shape_env.observer = observer
        self.observer = observer
        self.values = RealValues(shape_env)
        self.inside_op = False
        self.convert = self.fake_tensor_converter.from_real_tensor
        vars(self.fake_tensor_converter)["from_real_tensor"] = self._convert
        observer.started(shape_env)

    def retire(self) -> None:
        """Become a plain mode with a plain environment, since the program keeps both."""
        env: Any = self.shape_env
        data_values(env).clear()
        del env.observer, self.observer, self.values, self.inside_op, self.convert
        del vars(self.fake_tensor_converter)["from_real_tensor"]
        env.__class__ = ShapeEnv
        self.__class__ = FakeTensorMode  # type: ignore[assignment]

    def _convert(self, mode: FakeTensorMode, tensor: torch.Tensor, *args: Any, **kw: Any) -> Any:
        with self._inside():
            fake = self.convert(mode, tensor, *args, **kw)
        self.values.record_original(fake, tensor)
        return fake

    @_overrides(FakeTensorMode)
    def _make_cache_entry(self, *args: Any, **kwargs: Any) -> Any:
        # torch compares sizes to see whether it may cache a result, and skips the cache if it
        # cannot. With the real values in sight, each comparison would become an assumption.
        with mock.patch.object(self.shape_env, DATA_VALUES, {}):
            return super()._make_cache_entry(*args, **kwargs)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """The ops in this block are steps of another op, and do not run on real values."""
        before, self.inside_op = self.inside_op, True
        try:
            yield
        finally:
            self.inside_op = before

    @_overrides(FakeTensorMode)
    def dispatch(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def fake_kernel() -> Any:
            if isinstance(func, HigherOrderOperator) and FakeTensorMode in func.python_key_table:
                return func.python_key_table[FakeTensorMode](self, *args, **(kwargs or {}))
            return FakeTensorMode.dispatch(self, func, types, args, kwargs)

        if self.inside_op or _needs_no_values(func, types):
            return fake_kernel()
        with self._inside():
            call = self._run(func, args, kwargs or {})
            if call is None:
                return fake_kernel()
            is_custom = isinstance(func, OpOverload) and not is_builtin(func)
            fake = self.observer.custom_op(call, fake_kernel) if is_custom else fake_kernel()
            for number, axis in self.values.bind(fake, call.result):
                self.observer.created(number, axis)
            return fake

    def _run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpCall | None:
        """Run an op on the real values. The result is None if it has none, or if it raises."""
        with eager():
            try:
                real_args, real_kwargs = pytree.tree_map(self.values.real, (args, kwargs))
                # The real tensor may have other strides than the fake one, and refuse a view.
                kernel = torch.reshape if func in _VIEWS else func
                result = kernel(*real_args, **real_kwargs)
            except NoValueError:
                return None
            except Exception as error:
                self.observer.failed(error)
                return None
        return OpCall(func, self, (args, kwargs), (real_args, real_kwargs), result)


def _needs_no_values(func: Any, types: Sequence[type]) -> bool:
    is_query = func.namespace in ("prim", "profiler") or func.__name__.startswith("sym_")
    # A tensor subclass handles the op itself, and its ops on inner tensors come back here.
    has_subclass = any(kind.__name__ != "FakeTensor" for kind in types)
    return is_query or has_subclass or _in_subgraph()


def _in_subgraph() -> bool:
    """Whether torch is tracing the body of an op such as `cond`, which may never run."""
    frame, traces = inspect.currentframe(), 0
    while frame:
        traces += frame.f_code is _TRACE_A_GRAPH
        frame = frame.f_back
    return traces > 1
