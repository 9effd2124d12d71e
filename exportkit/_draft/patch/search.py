"""The loop that adds and revises fixes until the model exports or nothing is left to try."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from exportkit._draft.drafting import Drafted, LineHints, draft
from exportkit._draft.patch.files import SourceFile
from exportkit._draft.patch.kernels import KernelFix, kernel_fix, op_of
from exportkit._draft.patch.notes import notes_on
from exportkit._draft.patch.revision import FixError, LineFix, Revision, Spot
from exportkit._draft.patch.running import original_spot, running
from exportkit._draft.patch.trials import Trials
from exportkit._draft.result import DraftResult, Finding
from exportkit._draft.rewrite.api import Depth
from exportkit._draft.rewrite.editor import NoRewriteError
from exportkit._errors import InputError
from exportkit._export.prepare import ExportRequest
from exportkit._text import clipped, error_summary
from exportkit._torch.tracing.control_flow import quietly

_KERNELS = ("missing_fake_kernel", "mismatched_fake_kernel")
_NO_REWRITE = "no rewrite of it is known that holds for every input"
_DRAFT_AGAIN = "# Apply the patch and draft again to see what can be done here."


@dataclass(frozen=True)
class _Attempt:
    """The result of trying one revision. Its findings name the lines of the original files.

    Attributes:
        stop: The last finding, if there is no program because of it.
        problem: How the patched code differs from the original, if it does.
    """

    findings: tuple[Finding, ...] = ()
    hints: Mapping[Spot, LineHints] = field(default_factory=dict)
    stop: Finding | None = None
    problem: str | None = None

    @property
    def complaints(self) -> list[tuple[Spot, str]]:
        return [(_spot(finding), finding.message) for finding in self.findings]


def patch(
    result: DraftResult, root: Path, request: ExportRequest, options: Mapping[str, Any]
) -> tuple[str, tuple[Finding, ...]]:
    """The diff with its notes, and the findings that it leaves, each with the reason."""
    with quietly():
        return _PatchSearch(result, request, options, root).run()


class _PatchSearch:
    def __init__(
        self, result: DraftResult, request: ExportRequest, options: Mapping[str, Any], root: Path
    ) -> None:
        self._request, self._options, self._first = request, options, result
        self._open = cache(partial(SourceFile, root=root))
        self._trials = Trials(request, result.program)
        # No rewrite mends a program that leaves other values in its arguments or state than the
        # model does. That finding stays, and only the results of later programs are compared.
        last = result.findings[-1]
        self._wrong_writes = (last,) if result.program and last.kind == "untraceable" else ()
        self._fixes: dict[Spot, LineFix] = {}
        self._kernels: dict[str, KernelFix] = {}
        self._kernel_reasons: dict[str | None, str] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._has_drafted_other_calls = False
        self._tried_keeping_shapes: set[Spot] = set()
        # For each fix that `_look_behind` has added, the rewrite that runs its line.
        self._behind: dict[Spot, Spot] = {}
        self._settled: set[Spot] = set()  # The rewrites inside which no more fixes are sought.

    def run(self) -> tuple[str, tuple[Finding, ...]]:
        # Each round adds a fix, deepens one or moves one to its next style. Fixes are removed at
        # most once for each rewrite, so the rounds end.
        while True:
            revision = self._revision(self._fixes)
            attempt = self._attempt(revision)
            if not (self._improve(revision, attempt) or self._drop_needless(attempt)):
                break
        diff = revision.diff()
        remaining = (*attempt.findings, *self._wrong_writes) if diff else self._first.findings
        left_out = tuple(map(self._left_out, remaining))
        return diff and notes_on(revision, self._fixes, self._trials, left_out) + diff, left_out

    def _revision(self, fixes: Mapping[Spot, LineFix]) -> Revision:
        while True:
            try:
                return Revision(fixes, self._kernels.values(), self._trials.watch, self._open)
            except FixError as error:
                self._fail(error.spot, error.reason)
                fixes = {**fixes, error.spot: self._fixes[error.spot]}

    def _fail(self, spot: Spot, reason: str) -> None:
        self._fixes.setdefault(spot, LineFix()).fail(reason)

    def _attempt(self, revision: Revision) -> _Attempt:
        if (diff := revision.diff()) not in self._attempts:
            try:
                with running(revision):
                    self._attempts[diff] = self._try_out(revision)
            except Exception as error:
                if not diff:
                    raise
                self._attempts[diff] = _Attempt(problem=f"raises {error_summary(error)}")
        return self._attempts[diff]

    def _try_out(self, revision: Revision) -> _Attempt:
        if revision.extents and (problem := self._trials.eager_problem()):
            return _Attempt(problem=problem)
        drafted = self._draft(self._request, revision)
        findings, hints = drafted.result.findings, drafted.hints
        if (program := drafted.result.program) is None:
            return _Attempt(findings, hints, stop=findings[-1])
        if not revision.files:
            return _Attempt(findings, hints)
        problem = self._trials.program_problem(program, with_writes=not self._wrong_writes)
        return _Attempt(findings, hints, problem=problem)

    def _draft(self, request: ExportRequest, revision: Revision) -> Drafted:
        """A draft of the revision that is running, which names the lines of the original files."""
        drafted = draft(request, self._options)
        findings = tuple(self._at_original(revision, each) for each in drafted.result.findings)
        hints = {original_spot(revision, *at): each for at, each in drafted.hints.items()}
        return Drafted(replace(drafted.result, findings=findings), hints)

    def _at_original(self, revision: Revision, finding: Finding) -> Finding:
        def moved(place: Any) -> Any:
            filename, lineno = original_spot(revision, place.filename, place.lineno)
            if filename == place.filename:
                return place
            source = revision.files[filename].source.lines[lineno - 1].strip()
            return replace(place, filename=filename, lineno=lineno, source=source)

        at_original: Finding = replace(moved(finding), stack=tuple(map(moved, finding.stack)))
        return at_original

    def _improve(self, revision: Revision, attempt: _Attempt) -> bool:
        """Revise the fixes to deal with what an attempt found, and say whether any changed."""
        if attempt.problem:
            return self._drop_culprit(revision, f"the patched code {attempt.problem}")
        if self._keep_shapes(revision, attempt):
            return True
        # A line gets one change in a round. If it has findings about both sizes and data, the one
        # about data is answered, because it needs the deeper rewrite.
        ordered = sorted(attempt.findings, key=lambda finding: finding.kind == "data_dependent")
        by_line = {(*_spot(f), op_of(f), f.kind == "untraceable"): f for f in ordered}
        changes = [self._answer(each, revision, attempt) for each in by_line.values()]
        if any(changes) or attempt.stop is None:
            return any(changes)
        return self._get_past(attempt.stop, revision)

    def _keep_shapes(self, revision: Revision, attempt: _Attempt) -> bool:
        """If a rewritten line still has a finding, try stating the shapes after other branches.

        torch gives the result of a `cond` new symbolic sizes, even where its branches agree on
        them. A later line may then fail only because it cannot tell that two sizes are equal.
        """
        spots = {_spot(finding) for finding in attempt.findings} & revision.extents.keys()
        if not spots - self._tried_keeping_shapes:
            return False
        self._tried_keeping_shapes |= spots
        fixes = {spot: self._fixes.get(spot, LineFix()) for spot in revision.extents}
        others = {
            at: replace(fix, keeps_shapes=True) for at, fix in fixes.items() if at not in spots
        }
        other = self._attempt(self._revision(self._fixes | others))
        is_better = not other.problem and spots.isdisjoint(map(_spot, other.findings))
        if is_better:
            self._fixes |= others
        return is_better

    def _answer(self, finding: Finding, revision: Revision, attempt: _Attempt) -> bool:
        """Take the next untried step for one finding, and say whether there was one."""
        if finding.kind in _KERNELS:
            return self._add_kernels([finding])
        if finding.kind == "untraceable":
            return False
        spot, is_guard = _spot(finding), finding.kind == "guard_added"
        fix = self._fixes.setdefault(spot, LineFix())
        hints = attempt.hints.get(spot, LineHints())
        fix.traced.update(hints.traced)
        if fix.finding is None:
            # A line that narrows a dim may only need `.shape[0]` in the place of `len()`.
            is_light = is_guard and not finding.source.startswith("for ")
            fix.finding, fix.depth = finding, Depth.NUMBERS if is_light else Depth.SIZES
        elif fix.style is None:
            return False
        elif fix.depth < Depth.SIZES:
            fix.depth = Depth.SIZES
        elif fix.depth < Depth.INDICES and finding is attempt.stop and spot not in revision.extents:
            fix.depth = Depth.INDICES
        elif is_guard and spot in revision.extents and self._look_behind(finding, revision):
            pass
        elif not fix.checks and hints.checks:
            fix.checks = hints.checks
        elif spot not in revision.extents:
            fix.style, fix.reason = None, fix.reason or _NO_REWRITE
        elif is_guard and finding.message != fix.finding.message and not _makes_static(finding):
            return False  # The dim varies now, if not as widely as was declared.
        else:
            fix.fail(f"the problem remains after its rewrite ({_gist(finding)})")
        return True

    def _look_behind(self, finding: Finding, revision: Revision) -> bool:
        """Revise the fixes for what narrows a dim inside a rewrite, and say whether any changed.

        torch blames the call of `cond` or `while_loop` for each guard that its functions add.
        """
        if (spot := _spot(finding)) in self._settled:
            return False
        moved = {(spot[0], line) for line in revision.extents[spot]}
        # After the head of a loop has made a dim static, its body adds no guard that a draft could
        # show. So if the drafts find nothing, each line is tried.
        ran = (at for at in sorted(moved) if self._trials.watch.ways_out_of(*at))
        fixes = self._narrowing_lines(spot, moved) or {
            at: LineFix(finding, Depth.SIZES) for at in ran if at not in self._fixes
        }
        if not fixes and _makes_static(finding):
            return self._give_up_behind(spot)
        self._fixes |= fixes
        self._behind |= dict.fromkeys(fixes, spot)
        return bool(fixes)

    def _narrowing_lines(self, spot: Spot, moved: set[Spot]) -> dict[Spot, LineFix]:
        """New fixes from drafts without the rewrite of a spot, on calls that run its lines."""
        # A line that narrows a dim may hide later ones, so the known ones stay rewritten.
        known = {
            at: fix
            for at, fix in self._fixes.items()
            if at != spot and fix.finding and fix.finding.kind == "guard_added"
        }
        without, fixes = self._revision(known), {}
        with running(without):
            for call in self._trials.calls_covering(moved):
                try:
                    drafted = self._draft(self._request.with_example(*call), without)
                except InputError:
                    continue  # Its sizes break something that the user declared.
                for each in drafted.result.findings:
                    at, places = _spot(each), map(_spot, (each, *each.stack))
                    if each.kind == "guard_added" and not moved.isdisjoint(places):
                        traced = drafted.hints.get(at, LineHints()).traced
                        fixes[at] = LineFix(each, Depth.SIZES, traced=dict(traced))
        # Only so many lines ran, whereas code that torch generates has a new name in each trace.
        ran = self._trials.watch.ways_out_of
        return {at: fix for at, fix in fixes.items() if ran(*at) and at not in self._fixes}

    def _give_up_behind(self, spot: Spot) -> bool:
        """Remove the fixes inside a rewrite, which may do better without them."""
        self._settled.add(spot)
        inner = [at for at, outer in self._behind.items() if outer == spot]
        for at in inner:
            del self._behind[at]
            fix, outer = self._fixes.pop(at), self._fixes[spot]
            if fix.style is None and _spot(fix.finding) == at and not outer.reason:
                outer.reason = f"it runs {Path(at[0]).name}:{at[1]}, and there {fix.reason}"
        return bool(inner)

    def _drop_needless(self, attempt: _Attempt) -> bool:
        """Remove each fix inside a rewrite that changes no finding, and say if any was tried."""
        behind, self._behind = self._behind, {}
        self._settled.update(behind.values())
        for spot in behind:
            fewer = {at: fix for at, fix in self._fixes.items() if at != spot}
            other = self._attempt(self._revision(fewer))
            if not other.problem and other.complaints == attempt.complaints:
                del self._fixes[spot]
        return bool(behind)

    def _add_kernels(self, findings: Iterable[Finding]) -> bool:
        count = len(self._kernels)
        for finding in findings:
            op = op_of(finding)
            if op not in self._kernels and op not in self._kernel_reasons:
                try:
                    kernel = kernel_fix(finding, self._open)
                    self._kernels[kernel.op] = kernel
                except NoRewriteError as error:
                    self._kernel_reasons[op] = str(error)
        return len(self._kernels) > count

    def _get_past(self, stop: Finding, revision: Revision) -> bool:
        """Deal with a trace that stopped at a line for which no further fix can be tried."""
        if stop.kind in _KERNELS and not self._has_drafted_other_calls:
            # The op is in a branch that the example skips, so other calls must show what it does.
            self._has_drafted_other_calls = True
            for call in self._trials.calls_through(*_spot(stop)):
                request = ExportRequest(self._request.model, *call, None, None)
                findings = draft(request, self._options).result.findings
                if self._add_kernels(each for each in findings if each.kind in _KERNELS):
                    self._has_drafted_other_calls = False
                    return True
        why = f"at {Path(stop.filename).name}:{stop.lineno}: {_gist(stop)}"
        for place in map(_spot, (stop, *reversed(stop.stack))):
            around = [
                spot
                for spot, lines in revision.extents.items()
                if spot[0] == place[0] and place[1] in lines
            ]
            if around:
                spot = min(around, key=lambda s: (s != place, len(revision.extents[s])))
                self._fail(spot, f"its rewrite does not export ({why})")
                return True
        return self._drop_culprit(revision, f"the patched code gives no program to check ({why})")

    def _drop_culprit(self, revision: Revision, reason: str) -> bool:
        """Add the fixes one by one, and reject the first with which the code goes wrong."""
        spots = [spot for spot in revision.extents if spot not in revision.inner]
        spots = spots or list(revision.extents)
        if not spots:
            self._kernel_reasons.update(dict.fromkeys(self._kernels, reason))
            had_kernels = bool(self._kernels)
            self._kernels.clear()
            return had_kernels
        was_stopped = self._first.program is None
        for count, spot in enumerate(spots, 1):
            fewer = {at: fix for at, fix in self._fixes.items() if at not in spots[count:]}
            attempt = self._attempt(self._revision(fewer))
            if spot == spots[-1] or attempt.problem or (attempt.stop and not was_stopped):
                self._fail(spot, reason)
                break
        return True

    def _left_out(self, finding: Finding) -> Finding:
        """A remaining finding, with the reason. Its fix is for the original code, if known."""
        if finding.kind in _KERNELS:
            reason = self._kernel_reasons.get(op_of(finding), "its fake kernel is still wrong")
        else:
            fix = self._fixes.get(_spot(finding))
            reason = (fix and fix.reason) or _NO_REWRITE
        same = (
            f for f in self._first.findings if (_spot(f), f.kind) == (_spot(finding), finding.kind)
        )
        if finding.kind == "data_dependent":
            finding = next(same, replace(finding, fix=_DRAFT_AGAIN))
        return replace(finding, message=f"Not patched, because {reason}. {finding.message}")


def _spot(place: Any) -> Spot:
    return place.filename, place.lineno


def _makes_static(finding: Finding) -> bool:
    return " is fixed at " in finding.message


def _gist(finding: Finding) -> str:
    return clipped(" ".join(finding.message.split()), 300).rstrip(".")
