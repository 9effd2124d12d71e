"""Running a plan on calls: the quick check first, and the explainer only if that says no."""

from __future__ import annotations

from typing import Any

from exportkit._contract.check.compiled.api import quick_check
from exportkit._contract.check.explain import Explanation
from exportkit._contract.check.explain_sizes import read_dims
from exportkit._contract.check.library import ArrayLibrary
from exportkit._contract.check.shorthands import optional_names, written_out
from exportkit._contract.check.spelling import Call, bind_arguments, respell
from exportkit._contract.plan import Plan
from exportkit._contract.spec import ContainerNode, nodes


class Checker:
    """Checks calls.

    Attributes:
        quick: The check that only says yes or no.
    """

    def __init__(self, plan: Plan, library: ArrayLibrary) -> None:
        self._plan, self._library, arguments = plan, library, plan.spec.arguments
        self._keywords: tuple[str, ...] | None = None
        if not any(
            isinstance(x, ContainerNode) and x.kind == "mapping" for _, x in nodes(arguments)
        ):
            self._keywords = tuple(each.name for each in arguments if each.keyword)
        self._optional = optional_names(plan)
        self.quick = quick_check(plan, library)
        # `InputContract.check` reads these directly, which saves a call on its fast path.
        self.is_traced, self.judge = library.is_traced, self.quick.judge
        self.in_python = self.quick.in_python

    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """The graph's inputs, or None if the explainer must judge the call."""
        return (self.in_python if self.is_traced() else self.quick.accept)(args, kwargs)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        return Explanation(self._plan, self._library, args, kwargs, any_spelling=False)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call as the program was exported. Raises `InputError`."""
        if self._is_as_exported(args, kwargs):
            return args, kwargs
        call = self._respelled(args, kwargs)
        if self.accept(*call) is None:
            self._tolerate(args, kwargs)
        return call

    def _is_as_exported(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the call is good as it is. The check would let a dict have another order."""
        is_in_order = self._keywords is not None and tuple(kwargs) == self._keywords
        return is_in_order and self.accept(args, kwargs) is not None

    def accepts_any_spelling(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the quick check accepts the call once it is spelled as at export."""
        return self.accept(*self._respelled(args, kwargs)) is not None

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The graph's inputs for a call in any spelling. Raises `InputError`."""
        inputs = self.accept(*self._respelled(args, kwargs))
        if inputs is not None:
            return inputs
        explanation = self._tolerate(args, kwargs)
        if not all(path in explanation.values for path in self._plan.inputs):
            raise explanation.error()  # Ignored or not, the graph cannot run without an input.
        return tuple(explanation.values[path] for path in self._plan.inputs)

    def sizes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
        """The dims of a call in any spelling. Raises `InputError`."""
        inputs = self.accept(*self._respelled(args, kwargs))
        if inputs is None:
            return read_dims(self._plan, self._tolerate(args, kwargs).measurable)
        return read_dims(self._plan, dict(zip(self._plan.inputs, inputs, strict=True)))

    def _respelled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        spec = self._plan.spec
        binding = bind_arguments(spec, args, kwargs, self._optional)
        values = written_out(self._plan, self._library, binding.values)
        is_whole = not binding.problems and len(values) == len(spec.arguments)
        return respell(spec, values) if is_whole else (args, kwargs)

    def _tolerate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        """Raise, unless the contract ignores all that is wrong."""
        explanation = Explanation(self._plan, self._library, args, kwargs, any_spelling=True)
        if explanation.violations:
            raise explanation.error()
        return explanation
