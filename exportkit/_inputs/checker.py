"""Running a plan on calls: the generated check first, and the explainer only if that says no."""

from __future__ import annotations

from typing import Any

from exportkit._inputs.check import generate_check
from exportkit._inputs.explain import Explanation
from exportkit._inputs.plan import Plan
from exportkit._inputs.spec import is_graph_input
from exportkit._inputs.spelling import Call, bind_arguments, respell


class Checker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.accept = generate_check(plan)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        return Explanation(self._plan, args, kwargs, any_spelling=False)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call as the program was exported. Raises `InputError`."""
        call = self._respelled(args, kwargs)
        if self.accept(*call) is None:
            self._tolerate(args, kwargs)
        return call

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The graph's inputs for a call in any spelling. Raises `InputError`."""
        inputs = self.accept(*self._respelled(args, kwargs))
        if inputs is not None:
            return inputs
        explanation = self._tolerate(args, kwargs)
        paths = [path for path, leaf in self._plan.leaves.items() if is_graph_input(leaf)]
        if not all(path in explanation.leaves for path in paths):
            raise explanation.error()  # Ignored or not, the graph cannot run without an input.
        return tuple(explanation.leaves[path] for path in paths)

    def _respelled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        binding = bind_arguments(self._plan.spec, args, kwargs)
        return (args, kwargs) if binding.problems else respell(self._plan.spec, binding.values)

    def _tolerate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        """Raise, unless the contract ignores all that is wrong."""
        explanation = Explanation(self._plan, args, kwargs, any_spelling=True)
        if explanation.violations:
            raise explanation.error()
        return explanation
