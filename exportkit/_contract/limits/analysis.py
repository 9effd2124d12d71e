"""Running the analysis on each lookup of a program, and gathering the limits that it finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from exportkit._contract.limits import ops
from exportkit._contract.limits.arithmetic import Bounds
from exportkit._contract.limits.bounds import Forward
from exportkit._contract.limits.demands import Backward, Demands, Need
from exportkit._contract.limits.doubts import Doubts
from exportkit._contract.limits.flow import Flow, IndexingCall, Term, is_from_data, terms_in
from exportkit._contract.limits.graph import ProgramGraph
from exportkit._contract.limits.lookups import INDEXING_OPS, Lookup, lacks_rule, lookups
from exportkit._contract.limits.merge import ElementLimits, without_implied
from exportkit._contract.limits.reasons import place_of, reason_for
from exportkit._contract.limits.size_one import needs_of_compilers
from exportkit._contract.limits.unguarded.operands import agreements, mask_counts
from exportkit._contract.narrow import narrowed, ranges_of
from exportkit._contract.spec import ElementLimit, Spec, TensorLeaf, leaves
from exportkit._symbolic.expressions import (
    UNDEFINED,
    Condition,
    Expr,
    Op,
    apply,
    conjuncts,
    symbols,
)
from exportkit._symbolic.inequalities import Prover, add, join
from exportkit._symbolic.intervals import ANY, ASSUMED_MIN, FALSE, Interval, bounds

LARGEST_DIM = 2**30
"""A dim without a bound is taken to be no larger, so that sums and products of dims fit int64."""

# torch decomposes these functions into indexing ops, with indices that it keeps in range itself.
_INDEX_ON_THEIR_OWN = (
    *("interpolate", "upsample", "pad", "reflection_pad", "replication_pad", "roll", "adaptive_"),
    *("grid_sample", "unfold", "fold", "im2col", "col2im", "repeat_interleave"),
)
# These refuse a negative index, but decompose into `index_put`, which takes one.
_DECOMPOSE_LENIENTLY = ("index_add", "index_copy", "max_unpool")
# What the rules raise for a bound that has grown too long, or for a rare overload whose arguments
# are not those of its namesakes. The op is then unproven.
_UNEXPECTED = (LookupError, AttributeError, *UNDEFINED)


@dataclass
class LookupResult:
    """What was found for one lookup.

    Attributes:
        lookup: None for an op that has no rules.
        position: Which of the call's lookups it is.
        proven: Whether the safe limits keep the index in range.
        limited: The inputs on whose elements it puts a limit.
    """

    call: IndexingCall
    lookup: Lookup | None
    position: int = 0
    reason: str = ""
    proven: bool = False
    limited: tuple[str, ...] = ()


class Analysis:
    """The limits that the indexing ops of a program put on its inputs.

    Args:
        recorded: The spec with all that torch has recorded.
        dims: What each of torch's symbols is in terms of that spec's dims.

    Attributes:
        recorded: That spec, with what a call writes and what the recorded shapes assume.
        stored: The elements of the stored tensors on which the limits may rest, by name.
    """

    def __init__(self, recorded: Spec, program: ProgramGraph, dims: Mapping[str, Expr]) -> None:
        self.stored: dict[str, Sequence[int] | None] = {}
        self._tensors = {
            path: leaf
            for path, leaf in leaves(recorded.arguments)
            if isinstance(leaf, TensorLeaf) and leaf.layout == "strided"
        }
        paths = {key: path for key, path in program.paths.items() if path in self._tensors}
        self._flow = Flow(replace(program, paths=paths), dims)
        mutated = self._flow.mutated | program.updated_inputs
        self.recorded = replace(
            recorded,
            mutated_inputs=tuple(path for key, path in program.paths.items() if key in mutated),
            mutated_state=tuple(
                tensor.name
                for key, tensor in program.stored.items()
                if key in mutated or tensor.name in program.updated
            ),
        )
        self.outcomes = [outcome for call in self._flow.indexing for outcome in _outcomes(call)]
        self._prover = _prover(recorded)
        example = {dim.name: dim.example or max(dim.min or 0, ASSUMED_MIN) for dim in recorded.dims}
        self._doubts = Doubts(self._prover, example)
        assumptions = tuple(map(Condition, self._doubts.of_all(self._flow.terms)))
        needs = needs_of_compilers(self._flow.terms, self._doubts.small)
        self.recorded = replace(self.recorded, assumptions=assumptions, compiler_assumptions=needs)
        self._certain: list[Condition] = []
        self._safe: list[Condition] = []
        self._certain_elements = ElementLimits(self._prover)
        self._safe_elements = ElementLimits(self._prover)
        self._solve_all()
        self._agreed: set[Expr] = set()  # Each layer of a model tends to repeat the same tests.
        self._unagreed: dict[str, None] = {}
        for call in self._flow.unguarded:
            with suppress(*_UNEXPECTED):
                self._add_agreements(call)

    def spec(self) -> Spec:
        """The recorded spec with the certain conditions, and with the safe limits beside them."""
        spec = narrowed(self.recorded, without_implied(self._certain, self._prover))
        unproven = (_unproven(outcome) for outcome in self.outcomes if not outcome.proven)
        return replace(
            spec,
            elements=self._safe_elements.limits(list(self._tensors)),
            safe_conditions=tuple(without_implied(self._safe, _prover(spec))),
            unproven=(*unproven, *self._unagreed),
        )

    def certain_spec(self) -> Spec:
        """A spec that refuses only calls that would crash, as long as no input is empty."""
        elements = self._certain_elements.limits(list(self._tensors))
        return replace(self.spec(), elements=elements, safe_conditions=(), values=True)

    @cached_property
    def _mask_counts(self) -> dict[Term, Expr]:
        return mask_counts(self._flow.terms)

    @cached_property
    def _usual_sizes(self) -> dict[str, Interval]:
        """The range of each dim without the sizes 0 and 1."""
        ranges = self._prover.ranges.items()
        return {dim: (min(max(low, ASSUMED_MIN), high), high) for dim, (low, high) in ranges}

    @cached_property
    def _unless_empty(self) -> Prover:
        axes = {size for leaf in self._tensors.values() for size in leaf.shape}
        return self._prover.given(apply(">=", size, 1) for size in axes)

    def _solve_all(self) -> None:
        """Solve each lookup alone, and then the unproven ones with the limits found so far.

        The limits that other ops put on `a` and `b` may prove an index such as `10*a + b`. Last,
        each input that seems to be a mask is taken to hold only 0 and 1.
        """
        backward = Backward(Forward(self._prover, {}, self.stored))
        for outcome in self.outcomes:
            self._solve(outcome, backward, exact=True)
        if not (rest := [outcome for outcome in self.outcomes if not outcome.proven]):
            return
        limits = self._safe_elements.limits(list(self._tensors))
        known = {each.path: self._bounds(each) for each in limits if each.stretch is None}
        masks = [None, *(path for path in self._masks() if path not in known)]
        for mask in masks if known else masks[1:]:
            assumed = known if mask is None else {**known, mask: Bounds(0, 1)}
            backward = Backward(Forward(self._prover, assumed, self.stored))
            for outcome in rest:
                if not outcome.proven:
                    self._solve(outcome, backward, exact=False, mask=mask)

    def _bounds(self, limit: ElementLimit) -> Bounds:
        least, most = ops.INTEGERS[self._tensors[limit.path].dtype]
        low = least if limit.min is None else limit.min
        high = most if limit.max is None else limit.max
        if (ignored := limit.ignore_index) is not None:
            low, high = self._prover.least(low, ignored), self._prover.greatest(high, ignored)
        return Bounds(low, high)

    def _is_past_dtype(self, limit: ElementLimit) -> bool:
        """Whether a limit allows no value that its input can hold, as `at most -1` for uint8."""
        if self._tensors[limit.path].dtype not in ops.INTEGERS:
            return False
        allowed = self._bounds(limit)
        return self._prover.at_most(add(allowed.high, 1), allowed.low)

    def _masks(self) -> list[str]:
        """The integer inputs that seem meant to hold 0 and 1, by their names or by their uses."""
        casts = (term for term in self._flow.terms if term.op in ops.CASTS and term.dtype == "bool")
        as_bool = set()
        for term in casts:
            while term.op in ops.REARRANGES:
                term = term.arguments["self"]
            as_bool.add(term.arguments.get("path"))
        integers = (path for path, leaf in self._tensors.items() if leaf.dtype in ops.INTEGERS)
        return [path for path in integers if path in as_bool or "mask" in path.lower()]

    def _solve(
        self, outcome: LookupResult, backward: Backward, exact: bool, mask: str | None = None
    ) -> None:
        call, lookup = outcome.call, outcome.lookup
        if lookup is None:
            return
        prover = self._prover.given(call.reach.when) if call.reach.when else self._prover
        exact = exact and call.reach.surely and not lookup.offsets
        need = Need(lookup.low, lookup.high, exact, lookup.ignore_index, offsets=lookup.offsets)
        try:
            found = backward.demands(lookup.index, need, prover)
            if found and call.origin()[0].startswith(_DECOMPOSE_LENIENTLY) and lookup.low != 0:
                self._add_certain(outcome, found)
                found = backward.demands(lookup.index, replace(need, low=0, exact=False), prover)
        except _UNEXPECTED:
            return
        if found is None:
            return
        if mask is not None:
            found.elements.append((ElementLimit(mask, 0, 1), False))
        self._add_certain(outcome, found)
        outcome.proven = self._add_safe(outcome, lookup, found, mask)
        outcome.limited = tuple(limit.path for limit, _ in found.elements if limit.path != mask)

    def _add_certain(self, outcome: LookupResult, found: Demands) -> None:
        """An op crashes for a bad index only if it runs, and if it has any work to do."""
        if not any(exact for _, exact in (*found.conditions, *found.elements)):
            return
        call, lookup = outcome.call, outcome.lookup
        sizes = dict(found.sizes_passed)
        premises = {*found.premises, *call.reach.when}
        for term in terms_in(call.arguments.values()):
            indexed = lookup.axis if lookup and term is lookup.table else None
            sizes |= dict.fromkeys(size for axis, size in enumerate(term.shape) if axis != indexed)
            premises |= self._doubts(term)
        if not (lookup and lookup.always):
            premises |= {self._prover.condition(1, size) for size in sizes}
        for test, exact in found.conditions:
            # A size that the test itself rules out needs no mention, as `seq == 0` for `seq <= 9`.
            failing = self._prover.given([apply("not", test)])
            escapes = [self._negated(each) for each in premises if not failing.proves(each)]
            test = join("or", [test, *sorted(escapes, key=str)])
            if exact and test is not True and not is_from_data(test):
                self._certain.append(Condition(test, reason=outcome.reason))
        if all(map(self._unless_empty.proves, premises)):
            limits = (_with_reason(each, outcome.reason) for each, exact in found.elements if exact)
            self._certain_elements.add(limits)

    def _add_agreements(self, call: IndexingCall) -> None:
        """An agreement is safe as it stands, and certain once its exceptions are allowed."""
        not_reached = list(map(self._negated, call.reach.when))
        for test, exceptions, cause in agreements(call.op, call.arguments, self._mask_counts):
            if test is False or test in self._agreed:
                continue
            if self._prover.proves(test):
                self._agreed.add(test)
                continue
            if is_from_data(test):
                if call.op in INDEXING_OPS:
                    doubt = "the number of its values must match a size that depends on data"
                    self._unagreed[f"{place_of(call)}: {doubt}"] = None
                continue
            reason = cause.format(place=place_of(call))
            self._safe.append(Condition(join("or", [test, *not_reached]), reason=reason))
            doubts = {x for term in terms_in(call.arguments.values()) for x in self._doubts(term)}
            escapes = [*exceptions, *not_reached, *sorted(map(self._negated, doubts), key=str)]
            possible = (each for each in escapes if bounds(each, self._prover.ranges) != FALSE)
            certain = join("or", [test, *possible])
            if call.reach.surely and certain is not True and not is_from_data(certain):
                self._certain.append(Condition(certain, reason=reason))
                if certain == test:
                    self._agreed.add(test)

    def _negated(self, test: Expr) -> Expr:
        match test:
            case Op(">=", (str(dim), int(least))) if (
                self._prover.ranges.get(dim, ANY)[0] == least - 1
            ):
                return apply("==", dim, least - 1)
        return apply("not", test)

    def _add_safe(
        self, outcome: LookupResult, lookup: Lookup, found: Demands, mask: str | None
    ) -> bool:
        """Add the limits that make a lookup safe, unless no call of a usual size meets them."""
        guesses = (test for test, exact in found.conditions if not exact)
        if any(bounds(test, self._usual_sizes) == FALSE for test in guesses):
            return False
        premises = found.premises | self._doubts(lookup.table)
        ends = [end for limit, _ in found.elements for end in (limit.min, limit.max)]
        has_stretch = any(limit.stretch for limit, _ in found.elements)
        if found.conditions or has_stretch or not ends or any(map(symbols, ends)):
            premises |= self._doubts(lookup.index)
        if any(map(is_from_data, premises)):
            return False
        limits = [
            _with_reason(
                limit,
                f"a mask that picks {outcome.reason}" if limit.path == mask else outcome.reason,
            )
            for limit, _ in found.elements
        ]
        if any(map(self._is_past_dtype, limits)) or not self._safe_elements.add(limits):
            return False
        not_reached = list(map(self._negated, outcome.call.reach.when))
        for test in (*(test for test, _ in found.conditions), *sorted(premises, key=str)):
            tests = (join("or", [part, *not_reached]) for part in conjuncts(test))
            self._safe += [Condition(each, reason=outcome.reason) for each in tests]
        return True


def _outcomes(call: IndexingCall) -> Iterator[LookupResult]:
    if lacks_rule(call.op, call.arguments):
        yield LookupResult(call, None)
        return
    if call.origin()[0].startswith(_INDEX_ON_THEIR_OWN):
        return
    if not all(each.dtype for each in terms_in(call.arguments.values())):
        yield LookupResult(call, None)
        return
    for position, lookup in enumerate(lookups(call.op, call.arguments)):
        yield LookupResult(call, lookup, position, reason_for(call, lookup))


def _prover(spec: Spec) -> Prover:
    ranges = {
        dim: (max(low, -LARGEST_DIM), high if high < float("inf") else max(low, LARGEST_DIM))
        for dim, (low, high) in ranges_of(spec).items()
    }
    return Prover(ranges, (condition.expr for condition in spec.conditions))


def _with_reason(limit: ElementLimit, reason: str) -> ElementLimit:
    return replace(limit, min_reason=reason, max_reason=reason)


def _unproven(outcome: LookupResult) -> str:
    place = place_of(outcome.call)
    if outcome.lookup is None:
        return f"{place}: its indices are not analysed"
    low, high = outcome.lookup.low, outcome.lookup.high
    ends = f" ({low} to {high})" if isinstance(low, int) and isinstance(high, int) else ""
    return f"{place}: an index may lie outside {outcome.reason}{ends}"
