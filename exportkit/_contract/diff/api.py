"""`diff`. It needs no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from exportkit._contract.contract import InputContract, plan_of
from exportkit._contract.diff.elements import compare_elements
from exportkit._contract.diff.findings import SHAPE_OF_CALL, Findings
from exportkit._contract.diff.outputs import compare_mutations, compare_outputs
from exportkit._contract.diff.result import UNDECIDED, Change, ContractDiff
from exportkit._contract.diff.sizes import SizeComparison
from exportkit._contract.diff.structure import compare_structure
from exportkit._contract.plan import Plan
from exportkit._contract.rename import renamed
from exportkit._contract.spec import Spec, essence
from exportkit._errors import require_type
from exportkit._symbolic.linear import Work
from exportkit._text import listed

# A million steps take about a second.
_STEPS_TO_FIND_BREAKS = 20_000_000
_STEPS_TO_FIND_THE_REST = 300_000


def diff(old: InputContract, new: InputContract) -> ContractDiff:
    """Tell whether a new model can replace an old one without breaking its callers.

    Examples:
        >>> def contract(most):
        ...     shapes = [{0: torch.export.Dim("batch", min=1, max=most)}]
        ...     program = ek.export(torch.nn.ReLU(), (torch.ones(4),), dynamic_shapes=shapes)
        ...     return ek.InputContract.from_program(program)
        >>> ek.diff(contract(16), contract(64)).ok
        True
        >>> print(ek.diff(contract(64), contract(16)))
        1 breaking change
          input: axis 0 was between 1 and 64, and is now between 1 and 16; try batch = 17

    The limits that indexing puts on the inputs, such as a vocabulary, are compared even if neither
    contract has `values=True`. The values of the outputs are not compared; `verify` does that.

    Args:
        old: The contract that today's callers keep to.
        new: The contract of the model that is to replace it.

    Returns:
        Every change, and whether it is proved that none breaks a caller.

    Raises:
        TypeError: An argument is not an `InputContract`.
    """
    require_type("old", old, InputContract)
    require_type("new", new, InputContract)
    before, after = plan_of(old), plan_of(new)
    breaks, gains = Findings(True, after.spec.ignore), Findings(False, before.spec.ignore)
    sizes = _compare_calls(before, after, breaks, Work(_STEPS_TO_FIND_BREAKS))
    _compare_calls(after, before, gains, Work(_STEPS_TO_FIND_THE_REST))
    _report_unknowns(sizes)
    compare_mutations(sizes)
    harmless = [*compare_outputs(sizes), *_renamed_dims(sizes)]
    breaking = sorted(breaks.changes(), key=lambda change: change.kind == UNDECIDED)
    # A change such as another dtype is found in both directions.
    broken = {(change.kind, change.path) for change in breaking if change.kind != "guard"}
    messages = {change.message for change in breaking}
    wider = (
        change
        for change in gains.changes()
        if change.kind != UNDECIDED
        and change.message not in messages
        and (change.kind, change.path) not in broken
    )
    return ContractDiff(ok=not breaking, changes=(*breaking, *wider, *harmless))


def _compare_calls(source: Plan, target: Plan, findings: Findings, work: Work) -> SizeComparison:
    """Report the calls that the source accepts, and that the target refuses or would crash on."""
    pairs = compare_structure(source.spec, target.spec, findings)
    sizes = SizeComparison(source, target, pairs, findings, work)
    sizes.compare()
    if _checks_values(target.spec):
        compare_elements(sizes, given_limits=_checks_values(source.spec), exactly=True)
    elif None not in (source.spec.unproven, target.spec.unproven):
        # The target does not check its limits, but a call that breaks them may crash.
        safe = SizeComparison(source.safe, target.safe, pairs, findings, work)
        if target.safe is not target:
            safe.compare(beyond=sizes)
        compare_elements(safe, given_limits=True, exactly=False)
    return sizes


def _checks_values(spec: Spec) -> bool:
    return spec.values and "element" not in spec.ignore


def _report_unknowns(sizes: SizeComparison) -> None:
    old, new = sizes.source.spec, sizes.target.spec
    if None in (old.unproven, new.unproven) and None not in (old.outputs, new.outputs):
        message = "a contract does not know its limits on indices; make it again from its program"
        sizes.findings.add(UNDECIDED, "", message)
    elif old.unproven is not None:
        for line in Counter(new.unproven) - Counter(old.unproven):
            sizes.findings.add(UNDECIDED, "", f"an op that may crash is new or has changed: {line}")
    ignored = sorted(old.ignore & new.ignore & SHAPE_OF_CALL)
    if ignored and _calls_of(old) != _calls_of(new):
        message = (
            f"the contracts differ, and ignore {listed(ignored)}, so what they accept cannot be "
            "compared; compare them without that option"
        )
        sizes.findings.add(UNDECIDED, "", message)


def _calls_of(spec: Spec) -> Spec:
    """What a spec says of its inputs, whatever its dims are called."""
    numbered = renamed(spec, {dim.name: f"d{index}" for index, dim in enumerate(spec.dims)})
    return replace(essence(numbered), outputs=None, mutated_state=(), ignore=frozenset())


def _renamed_dims(sizes: SizeComparison) -> Iterator[Change]:
    for old, new in sizes.renamed_dims():
        yield Change(kind="renamed", path="", breaking=False, message=f"{old} is now called {new}")
