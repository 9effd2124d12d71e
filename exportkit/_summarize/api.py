"""`summarize`, for a program and for a saved file."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule

from exportkit._contract.contract import InputContract, plan_of
from exportkit._contract.files import open_model, reading
from exportkit._contract.plan import Plan
from exportkit._contract.read.archive import Archive
from exportkit._contract.read.saved_program import read_saved_program
from exportkit._errors import FormatError, require_type
from exportkit._graph.stacks import with_parents
from exportkit._program.state.lookup import input_specs, user_inputs, values_of
from exportkit._summarize.result import ModuleSummary, Summary
from exportkit._summarize.sizes import ConcreteSizes
from exportkit._summarize.tally import Tally, tally_of
from exportkit._summarize.weights import Span, bytes_in, saved_spans, spans_of
from exportkit._text import error_summary, listed
from exportkit._torch.programs import saved_graph_module
from exportkit._torch.shapes.fake import unset_fake_temporarily
from exportkit._torch.transforms import without_autocast


def summarize(program: ExportedProgram, sizes: Mapping[str, int] | None = None) -> Summary:
    """Count a program's ops, FLOPs and memory by module, without running it.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> program = ek.export(model, (torch.ones(2, 4),), dynamic_shapes={"input": "batch _"})
        >>> summary = ek.summarize(program, {"batch": 100})
        >>> summary.flops, summary.peak_bytes, summary.uncounted
        (6400, 6400, {'aten.relu.default': 1})
        >>> summary.modules["0"]
        ModuleSummary(ops=1, flops=6400, weight_bytes=160)

    FLOPs are those that torch's `FlopCounterMode` counts on the program's device, which are the
    ones in matrix products, convolutions and attention. A `cond` counts as its more expensive
    branch, and a `while_loop` as one round.

    Args:
        program: The program. Its weights may be meta or fake tensors.
        sizes: The values of dims, by the names in its contract. The others are as in the example.
            A size that depends on data can be given too, under the name that `notes` shows.

    Returns:
        The figures for one call.

    Raises:
        InputError: The program has no such dim, or does not accept these sizes.
        TypeError: `program` is not an `ExportedProgram`, or `sizes` is not a dict of ints.
    """
    require_type("program", program, ExportedProgram)
    input_specs(program)  # Raises if the signature does not match the graph.
    plan = plan_of(InputContract.from_program(program))
    weights = {name: spans_of(value) for name, value in values_of(program).items()}
    return _summary(program.graph_module, program.graph_signature, plan, weights, sizes)


def summarize_file(
    path: str | os.PathLike[str], sizes: Mapping[str, int], name: str | None
) -> Summary:
    """Summarize a saved program without reading its weights or needing its classes."""
    with Path(path).open("rb") as file, reading(path):
        archive = open_model(file, name)
        if not (isinstance(archive, Archive) and archive.has_program):
            raise FormatError("it has no graph to summarize; give a .pt2 from torch.export.save")
        spec, _ = read_saved_program(archive)
        try:
            module, signature = saved_graph_module(archive.model)
            weights = saved_spans(archive, file)
        except Exception as error:  # torch raises many kinds, such as for an op that it lacks.
            raise FormatError(
                f"torch cannot rebuild its graph ({error_summary(error)}). If it has custom ops, "
                "import their library, load the program and call exportkit.summarize."
            ) from None
    return _summary(module, signature, Plan(spec), weights, sizes)


def _summary(
    module: GraphModule,
    signature: ExportGraphSignature,
    plan: Plan,
    weights: Mapping[str, Sequence[Span]],
    sizes: Mapping[str, int] | None,
) -> Summary:
    inputs = list(user_inputs(module.graph, signature))
    concrete = ConcreteSizes(module, inputs, plan, sizes)
    with unset_fake_temporarily(), torch.inference_mode(False), without_autocast():
        tally = tally_of(module.graph, concrete)
    modules = _by_module(tally, weights)
    return Summary(
        sizes=concrete.dims,
        flops=modules[""].flops,
        weight_bytes=modules[""].weight_bytes,
        peak_bytes=tally.peak,
        modules=modules,
        uncounted=dict(tally.uncounted.most_common()),
        notes=tuple(_notes(tally)),
    )


def _by_module(tally: Tally, weights: Mapping[str, Sequence[Span]]) -> dict[str, ModuleSummary]:
    """Each module comes before its submodules, and those are in the order of their first ops."""
    ops, flops, spans = Counter({"": 0}), Counter[str](), defaultdict[str, list[Span]](list)
    for module in tally.ops:
        for name in with_parents(module):
            ops[name] += tally.ops[module]
            flops[name] += tally.flops[module]
    for weight, parts in weights.items():
        for name in with_parents(weight)[:-1]:
            spans[name] += parts
    rank = {name: index for index, name in enumerate({**ops, **spans})}
    return {
        name: ModuleSummary(ops=ops[name], flops=flops[name], weight_bytes=bytes_in(spans[name]))
        for name in sorted(rank, key=lambda name: [rank[each] for each in with_parents(name)])
    }


def _notes(tally: Tally) -> list[str]:
    notes = []
    if tally.attention_flops:
        notes.append(
            "torch has no formula for its fused attention on the CPU. Counted as on a GPU, that "
            f"would add {tally.attention_flops:,} FLOPs."
        )
    if tally.unknown_sizes:
        notes.append(
            "Calls and tensors whose sizes depend on data are left out. To count them, give "
            f"{listed(sorted(tally.unknown_sizes))} among the sizes."
        )
    if tally.open_loops:
        notes.append(f"One round is counted for {listed(sorted(tally.open_loops))}.")
    return notes
