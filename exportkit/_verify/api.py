"""The public function `verify`, which joins the parts of this folder."""

from __future__ import annotations

from functools import partial
from typing import cast

from torch import nn
from torch.export import ExportedProgram

from exportkit._contract.contract import InputContract, plan_of
from exportkit._contract.spec import TensorLeaf
from exportkit._errors import UnsupportedError, UnsupportedTypeError, require_type
from exportkit._progress import progress_bar
from exportkit._runtime.guards.api import Checked
from exportkit._runtime.guards.base import GuardedRuntime
from exportkit._symbolic.expressions import render
from exportkit._symbolic.search import Sizes
from exportkit._tensors.compare import Tolerance
from exportkit._verify.checks import AgreementCheck, RunFailure
from exportkit._verify.explore import Budget, Exploration, SizeTrial
from exportkit._verify.footprint import Footprint, estimated_bytes
from exportkit._verify.narrow import narrowed_spec, separating_conditions
from exportkit._verify.result import Mismatch, VerifyResult
from exportkit._verify.runs import Runs, is_checked


def verify(
    model: nn.Module,
    program: ExportedProgram | Checked,
    *,
    contract: InputContract | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_seconds: float | None = 30,
    max_bytes: int = 2**30,
    max_size: int = 100_000,
    progress: bool | None = None,
) -> VerifyResult:
    """Compare a program with its model at the sizes most likely to differ.

    Examples:
        >>> class FirstTwo(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x[:2].sum(0) / x[:2].shape[0]
        >>> model, shapes = FirstTwo(), [{0: torch.export.Dim("n", min=1)}]
        >>> program = torch.export.export(model, (torch.randn(4, 3),), dynamic_shapes=shapes)
        >>> result = ek.verify(model, program)
        >>> [(mismatch.sizes, mismatch.path) for mismatch in result.mismatches]
        [({'n': 1}, 'output')]
        >>> print(result.contract.dims["n"])
        n: at least 2

    It tries the example's sizes, then 0, 1, 2, each bound and a ladder of larger sizes, and
    bisects between a size that agreed and one that failed. The model, the program and the random
    generators end as they began.

    Args:
        model: The eager model, in the mode in which it was exported.
        program: The program, or a result of `guard` or `load`. Integer inputs and masks repeat the
            values of a program's example.
        contract: The sizes to draw from. By default, all that the program or the guard accepts.
        rtol: The relative tolerance for floats. By default it follows each output's dtype.
        atol: The absolute tolerance. By default, `rtol` times the typical size of the values.
        max_seconds: No run starts that is expected to end later than this. None is no limit.
        max_bytes: No run starts whose tensors are estimated to need more, beside the weights.
        max_size: The largest size to try for a dim that has no upper bound.
        progress: Whether to show the sizes that are being tried on standard error. By default they
            are shown only on a terminal, once the search has taken a second.

    Returns:
        The mismatches, a contract that refuses them, and how far the search went. The result is
        true if there is no mismatch.

    Raises:
        UnsupportedError: An option is out of range, or no inputs can be made for the program.
        GraphError: The contract is that of a program with other inputs.
        InputError: The contract accepts no sizes.
    """
    require_type(
        "model", model, nn.Module, advice="call verify(model, program)", error=UnsupportedTypeError
    )
    tolerance, budget = Tolerance(rtol, atol), Budget(max_seconds, max_bytes, max_size)
    contract = _contract_of(program) if contract is None else contract
    require_type("contract", contract, InputContract)
    plan = plan_of(contract)
    if any(isinstance(leaf, TensorLeaf) and leaf.device == "meta" for leaf in plan.leaves.values()):
        raise UnsupportedError(
            "the program takes meta tensors, which have no values to compare; export it with real "
            "weights and inputs"
        )
    runs = Runs(model, program, contract)
    check = AgreementCheck(runs, tolerance)
    search = plan.search
    example = search.nearest(runs.calls.example_sizes()) or search.pick({}, lambda: 0, start=1)

    bytes_at = partial(estimated_bytes, plan)
    if isinstance(program, ExportedProgram):
        bytes_at = partial(Footprint(program, plan).bytes_at)

    with progress_bar("verify", "sizes", progress) as bar:

        def failure_at(sizes: Sizes) -> RunFailure | None:
            bar.set_postfix({dim: str(size) for dim, size in sizes.items()}, refresh=False)
            bar.update()
            return check.failure_at(sizes) or (on_example if sizes == example else None)

        exploration = Exploration(plan, budget, failure_at, bytes_at)
        try:
            on_example = check.failure_on_example(example)
            exploration.run(example)
            if runs.undo_unnoticed_writes():
                exploration.repeat()  # Any of the runs may have made that write.
        except BaseException:
            runs.undo_unnoticed_writes()
            raise

    trials = list(exploration.trials.values())
    mismatches, contract = _conclude(trials, contract)
    return VerifyResult(
        mismatches,
        contract,
        tuple(trial.sizes for trial in trials),
        exploration.cut_short,
        tuple(check.random_outputs),
        exploration.at_max_size,
    )


def _contract_of(program: ExportedProgram | Checked) -> InputContract:
    if is_checked(program):
        return program.enforced if isinstance(program, GuardedRuntime) else program.contract
    advice = "export the model first, or put a runtime behind guard(runtime, contract)"
    require_type("program", program, ExportedProgram, advice=advice, error=UnsupportedTypeError)
    return InputContract.from_program(cast(ExportedProgram, program))


def _conclude(
    trials: list[SizeTrial], contract: InputContract
) -> tuple[tuple[Mismatch, ...], InputContract]:
    """The mismatches, smallest first, and the contract narrowed to refuse them."""
    agreed = [trial.sizes for trial in trials if trial.failure is None]
    failed = [(trial.sizes, trial.failure) for trial in trials if trial.failure is not None]
    if not failed:
        return (), contract
    failed.sort(key=lambda pair: sum(map(abs, pair[0].values())))
    conditions = separating_conditions(
        agreed, [sizes for sizes, _ in failed], example=trials[0].sizes
    )
    mismatches = tuple(
        Mismatch(sizes, failure.path, failure.error, failure.message, render(condition))
        for (sizes, failure), condition in zip(failed, conditions, strict=True)
    )
    return mismatches, InputContract(narrowed_spec(plan_of(contract).spec, conditions))
