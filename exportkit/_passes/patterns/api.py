"""`replace_pattern`: the step that finds, checks and replaces the matches of each graph."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import NoneType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from exportkit._errors import require_type
from exportkit._graph.bodies import bodies_of
from exportkit._graph.calls import aten_name
from exportkit._graph.types.fake import detect_fake_mode
from exportkit._graph.types.retype import autocast_of_body, autocast_of_trace
from exportkit._graph.walk import all_nodes
from exportkit._passes.framework.runner import run_pass
from exportkit._passes.framework.scope import Scope
from exportkit._passes.framework.sharing import Sharing
from exportkit._passes.patterns.hazards import MatchHazards
from exportkit._passes.patterns.replacement import Replacer
from exportkit._passes.patterns.search import Finder, PatternMatch
from exportkit._passes.patterns.sizes import SizeChecks
from exportkit._passes.patterns.sketch import Sketch
from exportkit._passes.patterns.templates import Setting
from exportkit._text import listed
from exportkit._torch.shapes.environments import mode_without_inputs
from exportkit._torch.shapes.fake import FakeTensorMode
from exportkit._torch.tracing.recording import without_kernel_logs
from exportkit._torch.transforms import without_autocast

_log = logging.getLogger("exportkit.replace_pattern")


def replace_pattern(
    program: ExportedProgram,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    *,
    where: Callable[[tuple[Node, ...]], object] | None = None,
) -> ExportedProgram:
    """Return a program that calls `replacement` wherever it computed what `pattern` does.

    Examples:
        >>> class Gate(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x * x.sigmoid()
        >>> program = ek.export(Gate(), (torch.ones(3),))
        >>> fused = ek.replace_pattern(program, lambda x: x * x.sigmoid(), torch.nn.functional.silu)
        >>> [str(node.target) for node in fused.graph.nodes]
        ['x', 'aten.silu.default', 'output']

    A pattern is found before and after decomposition, at any rank and size, and inside bodies such
    as the branches of a `cond`. Its constant arguments must match, defaults included. A match stays
    as it is if an inner value is needed outside it, or if something that it reads or makes is
    written while it runs. The logger `exportkit.replace_pattern` gives the reasons at `DEBUG`.

    Args:
        program: The program, which is not changed.
        pattern: A function that returns a tensor, or a tuple of them. Each positional parameter
            stands for a tensor, or captures a constant that is an argument of an op.
        replacement: A function or a custom op that takes the same arguments by position, and
            returns the same dtypes and shapes.
        where: Whether to replace a match. It gets the matched nodes in the order of the graph.

    Returns:
        The new program, which shares the weights that it does not mutate.

    Raises:
        TypeError: `program` is not an `ExportedProgram`, or another argument is not callable.
        ValueError: `pattern` cannot be a pattern, as when it branches on its arguments.
        GraphError: At some match, `replacement` fails, returns another type, writes to an
            argument, has a block such as `no_grad`, or does not hold at all the program's sizes.
    """
    require_type("program", program, ExportedProgram)
    require_type("pattern", pattern, Callable)
    require_type("replacement", replacement, Callable)
    require_type("where", where, Callable, NoneType)
    with without_autocast():
        return run_pass(program, _PatternStep(program, Sketch(pattern), replacement, where))


class _PatternStep:
    """The step. It sees the program's own graph first, and each body after its caller."""

    def __init__(
        self,
        program: ExportedProgram,
        sketch: Sketch,
        replacement: Callable[..., Any],
        where: Callable[[tuple[Node, ...]], object] | None,
    ) -> None:
        self._sketch, self._replacement, self._where = sketch, replacement, where
        self._checks = SizeChecks(program, sketch.whole)
        self._settings: dict[GraphModule, Setting] = {}
        self._returning_views: set[GraphModule] = set()

    def __call__(self, scope: Scope) -> bool:
        setting = self._settings.get(scope.module) or _setting_of(scope.module)
        sharing = Sharing(scope)
        hazards = MatchHazards(scope, sharing, returns_views=scope.module in self._returning_views)
        for node in scope.graph.nodes:
            for body in bodies_of(node):
                autocasts = (*setting.autocasts, autocast_of_body(node))
                self._settings[body.module] = replace(setting, autocasts=autocasts)
                if hazards.must_stay_a_view(node, after=node):
                    self._returning_views.add(body.module)
        replacer = Replacer(self._replacement, self._checks, scope, sharing, setting)
        matches = list(self._matches(scope, setting, hazards))
        with without_kernel_logs():
            kept = [match for match in matches if not replacer.replace_(match)]
        for match in kept:
            _log_reason(match, "one of its results is used before one of its inputs is made")
        return len(kept) < len(matches)

    def _matches(
        self, scope: Scope, setting: Setting, hazards: MatchHazards
    ) -> Iterator[PatternMatch]:
        """The matches to replace. Of two that overlap, the one that ends first wins."""
        finder = Finder(self._sketch, setting)
        calls = [node for node in scope.graph.nodes if node.op == "call_function"]
        # Most guesses are wrong, and torch would complain of them.
        with warnings.catch_warnings(), without_kernel_logs():
            warnings.simplefilter("ignore")
            found = [match for node in calls for match in finder.matches(node)]
        if not found:
            _log_no_match(calls)
        taken: set[Node] = set()
        judged: set[tuple[Node, ...]] = set()
        for match in found:
            if (nodes := match.nodes) in judged or not taken.isdisjoint(nodes):
                continue
            if reason := hazards.reason(match):
                _log_reason(match, reason)
                continue
            judged.add(nodes)
            if self._where is None or self._where(nodes):
                taken.update(nodes)
                yield match


def _log_no_match(calls: list[Node]) -> None:
    in_place = sorted({name for name in map(aten_name, calls) if re.search(r"[^_]_$", name)})
    hint = f"; its in-place ops ({listed(in_place)}) become plain ones by run_decompositions({{}})"
    _log.debug("a graph has no match%s", hint if in_place else "")


def _log_reason(match: PatternMatch, reason: str) -> None:
    _log.debug("the match at '%s' stays, because %s", match.nodes[-1].name, reason)


def _setting_of(root: GraphModule) -> Setting:
    own = detect_fake_mode(root) or FakeTensorMode()
    mode = mode_without_inputs(own.shape_env or ShapeEnv())
    ops = {node.target for node in all_nodes(root)}
    return Setting(mode, ops, (autocast_of_trace(root, own),))
