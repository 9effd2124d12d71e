"""`verify` on real programs."""

import io
import pickle
import random
import re
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.support import models
from tests.support.programs import module_of, reloaded

N, M = Dim("n", min=1), Dim("m", min=1)
DYNAMIC = {0: Dim.DYNAMIC}


def pair(forward, *args, shapes=({0: N},), **attributes):
    model = module_of(forward, **attributes)
    return model, torch.export.export(model, args, dynamic_shapes=shapes)


def verify(model, program, **options):
    """The result, once its contract is seen to refuse exactly the sizes that failed."""
    result = ek.verify(model, program, **{"max_size": 200, "max_seconds": 600, **options})
    failed = [mismatch.sizes for mismatch in result.mismatches]
    original = ek.InputContract.from_program(program)
    for sizes in (sizes for sizes in result.tried if sum(sizes.values()) < 1000):
        args, kwargs = original.sample(sizes)
        assert bool(result.contract.violations(*args, **kwargs)) == (sizes in failed)
    assert result.ok == bool(result) == (not failed)
    return result


def conditions(result):
    return {mismatch.condition for mismatch in result.mismatches}


def first_two(self, x):
    y = x[:2]
    return {"all": x, "mean": y.sum(0) / y.shape[0]}


def positions(self, x):
    """No rule follows an index through `|`, so the contract does not know the table's limit."""
    return x + self.table(torch.arange(x.shape[0]) | 0)


@pytest.mark.parametrize("form", [lambda p: p, reloaded, lambda p: p.run_decompositions()])
def test_wrong_at_size_one(form):
    model, program = pair(first_two, torch.zeros(4, 3), shapes=[DYNAMIC])
    result = verify(model, form(program))
    (mismatch,), (dim,) = result.mismatches, result.contract.dims.values()
    assert (mismatch.sizes, mismatch.path) == ({dim.name: 1}, "output['mean']")
    assert 0 < mismatch.error <= 0.5
    assert (dim.min, dim.max) == (2, None)


def test_wrong_at_size_zero():
    def forward(self, x):
        return x.mean(0) if x.shape[0] else torch.zeros(3)

    result = verify(*pair(forward, torch.randn(4, 3), shapes=[{0: Dim("n")}]))
    assert str(result) == (
        "Mismatch at 1 of the 20 sizes tried\n"
        "\n"
        "  at n=0\n"
        "    output is off by up to inf: at [0] it is nan, not 0\n"
        "    result.contract needs n >= 1\n"
        "\n"
        "Tried\n"
        "  n (axis 0 of x): 20 sizes from 0 to 200"
    )
    assert pickle.loads(pickle.dumps(result)).mismatches == result.mismatches


def test_tries_the_small_sizes_the_example_and_the_bounds():
    shapes = [{0: Dim("n", min=0, max=777)}, {0: Dim("m", min=11)}]
    result = verify(
        *pair(lambda s, x, y: x.sum() + y, torch.ones(14), torch.ones(15), shapes=shapes)
    )
    assert (result.ok, result.cut_short) == (True, {})
    assert {0, 1, 2, 14, 777} <= {sizes["n"] for sizes in result.tried}
    assert {11, 15, 200} <= {sizes["m"] for sizes in result.tried}


@pytest.mark.parametrize(("rows", "size", "limit"), [(77, N, 77), (100, 8 * N, 12)])
def test_finds_the_rows_of_a_table(rows, size, limit):
    table = nn.Embedding(rows, 3)
    model, program = pair(positions, torch.randn(16, 3), shapes=[{0: size}], table=table)
    result = verify(model, program)
    assert result.contract.dims["n"].max == limit
    first = result.mismatches[0]
    assert (first.sizes, first.path, first.error) == ({"n": limit + 1}, None, None)
    assert first.message == (
        f"the program raises InputError: x: leads to the index {rows} for embedding in table, but "
        f"that must be between 0 and {rows - 1} (the rows of table.weight); "
        "the model raises IndexError: index out of range in self"
    )
    stored = ek.InputContract.from_json(result.contract.to_json())
    assert verify(model, program, contract=stored).ok


def test_a_limit_that_the_contract_knows_is_no_mismatch():
    def forward(self, x):
        return x + self.table(torch.arange(x.shape[0]))

    result = verify(*pair(forward, torch.randn(16, 3), table=nn.Embedding(77, 3)))
    assert (result.ok, max(sizes["n"] for sizes in result.tried)) == (True, 77)


def test_finds_a_limit_that_two_dims_share():
    def forward(self, x, y):
        return positions(self, torch.cat([x, y]))

    example, table = (torch.randn(4, 3), torch.randn(6, 3)), nn.Embedding(50, 3)
    result = verify(*pair(forward, *example, shapes=[{0: N}, {0: M}], table=table))
    assert conditions(result) == {"m + n <= 50"}


def test_a_program_of_another_model_agrees_nowhere():
    program = torch.export.export(nn.Linear(3, 2), (torch.randn(4, 3),))
    result = verify(nn.Linear(3, 2), program)
    assert "result.contract refuses every call" in str(result)
    assert ek.InputContract.from_json(result.contract.to_json()).violations(torch.randn(4, 3))


def test_a_model_that_alone_raises():
    def forward(self, x):
        if x.shape[0] == 1:
            raise ValueError("one row\nis too few")
        return x + 1

    (mismatch,) = verify(*pair(forward, torch.randn(4), shapes=[DYNAMIC])).mismatches
    assert mismatch.message.endswith("returns a result, but the model raises ValueError: one row")


def test_tolerances():
    model, program = pair(lambda s, x: x * s.gain, torch.rand(4) + 1, gain=1.0)
    model.gain = 1.001
    assert not verify(model, program).ok
    assert verify(model, program, rtol=2e-3).ok
    assert verify(model, program, rtol=0, atol=2e-3).ok


def test_integers_and_masks_come_from_the_example():
    seen = []
    ids, padding = torch.tensor([5, 9, 7]), torch.tensor([0, 0, -torch.inf])
    forward = lambda s, ids, bias, x: x * ids + bias  # noqa: E731
    model, program = pair(forward, ids, padding, torch.tensor([2.0, 3, 4]), shapes=[{0: N}] * 3)
    model.register_forward_pre_hook(lambda module, args: seen.append(args))
    assert verify(model, program).ok
    ids, bias, x = next(args for args in seen if len(args[0]) == 5)
    assert (ids.tolist(), bias.tolist()) == ([5, 9, 7, 5, 9], [0, 0, -torch.inf, 0, 0])
    assert len(x.unique()) == 5
    assert 2 <= x.min() < x.max() <= 4


def test_indices_into_a_shrunk_axis_are_no_mismatch():
    example = torch.randn(9), torch.tensor([8, 2, 7])
    assert verify(*pair(lambda s, x, at: x[at], *example, shapes=[{0: N}, {0: M}])).ok


def test_a_model_that_refuses_random_floats_gets_the_example():
    example = torch.eye(3).repeat(4, 1, 1) + 0.5
    assert verify(*pair(lambda s, x: torch.linalg.cholesky(x), example)).ok


def test_without_example_inputs():
    model, program = pair(positions, torch.randn(4, 3), table=nn.Embedding(20, 3))
    program.example_inputs = None
    assert conditions(verify(model, program)) == {"n <= 20"}


def test_a_dynamic_int():
    def forward(self, x, steps):
        return x + self.table(torch.arange(steps) | 0).sum(0)

    shapes, table = [None, Dim.DYNAMIC], nn.Embedding(20, 3)
    result = verify(*pair(forward, torch.randn(3), 4, shapes=shapes, table=table))
    assert [dim.max for dim in result.contract.dims.values()] == [20]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.embedding = nn.Embedding(2, 3, max_norm=0.1)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("total", torch.zeros(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.steps.add_(1)
        self.total = self.total + x.sum(0)
        x.mul_(2)
        noise = torch.rand_like(x) + self.embedding(torch.arange(2)).sum(0)
        return F.dropout(self.norm(x), 0.5) * self.steps + noise, self.steps


@pytest.mark.long
@pytest.mark.parametrize("form", [lambda p: p, reloaded, lambda p: p.run_decompositions()])
def test_state_and_randomness_cause_no_mismatch_and_end_as_they_began(form):
    model, example = Stateful(), torch.randn(4, 3)
    shapes = [{0: Dim("n", min=2)}]
    program = form(ek.export(model, (example,), dynamic_shapes=shapes))
    model.steps += 3

    def state():
        tensors = [*model.state_dict().values(), *program.state_dict.values()]
        tensors += [*program.example_inputs[0], torch.get_rng_state()]
        identities = [*map(id, model.buffers())]
        return [x.tolist() for x in tensors], identities, model.calls, random.getstate()

    before = state()
    result = verify(model, program)
    assert (result.mismatches, result.random_outputs) == ((), ())
    assert state() == before


def test_an_interrupted_run_leaves_the_model_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Stateful()
    program = torch.export.export(model, (torch.randn(4, 3),))
    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        ek.verify(model, program)
    assert (model.steps, model.total.sum(), model.norm.num_batches_tracked) == (0, 0, 0)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("path", ["self.seen", "out"])
def test_a_wrong_mutation_is_a_mismatch(path):
    def forward(self, x, out):
        (out if path == "out" else self.seen).add_(x[:2].shape[0])
        return x + 1

    example, seen = (torch.randn(4), torch.zeros(())), nn.Buffer(torch.zeros(()))
    (mismatch,) = verify(*pair(forward, *example, shapes=[DYNAMIC, None], seen=seen)).mismatches
    assert (mismatch.path, mismatch.error) == (path, 1)


def test_outputs_that_draw_other_numbers_are_named_and_hide_no_error():
    def forward(self, x):
        torch.rand(3)  # Decomposing drops this draw.
        return x + torch.rand_like(x) + self.offset, first_two(self, x)["mean"]

    model, program = pair(forward, torch.randn(4, 3), shapes=[DYNAMIC], offset=0)
    program = program.run_decompositions()
    result = verify(model, program)
    assert result.random_outputs == ("output[0]",)
    assert [mismatch.path for mismatch in result.mismatches] == ["output[1]"]
    model.offset = 100
    assert conditions(verify(model, program)) == {"False"}


def test_padding_in_torchs_transformer_is_no_mismatch():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, mask_check=False).eval()
    example = torch.randn(2, 3, 4), torch.tensor([[False, False, True]] * 2)
    forward = lambda s, x, padding: s.encoder(x, src_key_padding_mask=padding)  # noqa: E731
    assert verify(*pair(forward, *example, shapes=None, encoder=encoder)).ok
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_memory_budget_counts_what_the_graph_makes():
    model, program = pair(lambda s, x: torch.outer(x, x).sum(), torch.randn(8), shapes=[{0: 2 * N}])
    result = verify(model, program, max_size=10**9, max_bytes=2**22)
    assert result.cut_short == {"n": "max_bytes"}
    largest = 2 * max(sizes["n"] for sizes in result.tried)
    assert 2**22 / 8 < 4 * largest**2 < 2**22
    assert str(result).endswith("cut short by max_bytes")
    assert repr(result).endswith("sizes tried, but max_bytes cut the search short>")


def test_the_report_says_where_max_size_ended_the_search():
    shapes = [{0: N}, {0: Dim("m", max=300)}]
    model, program = pair(lambda s, x, y: x.sum() + y, torch.ones(4), torch.ones(5), shapes=shapes)
    assert str(verify(model, program)).endswith("\nNot tried: n above max_size")


def test_the_report_shows_every_kind_of_mismatch_under_one_condition():
    def forward(self, x):
        return positions(self, x) * self.gain, x * self.gain

    model, program = pair(forward, torch.randn(4, 3), table=nn.Embedding(3, 3), gain=2)
    model.gain = 3
    report = str(verify(model, program))
    assert report.count("IndexError: index out of range") == 1
    assert re.search(r"output\[\d\] is off by .*; output\[\d\] differs too", report)


def test_the_values_of_the_example_are_tried_too():
    program = pair(lambda s, x: x.sign(), torch.tensor([0.0, 3, 4]))[1]
    (mismatch,) = verify(module_of(lambda s, x: x / x.abs()), program).mismatches
    assert (mismatch.sizes, mismatch.error) == ({"n": 3}, torch.inf)


def test_without_time_only_the_example_is_tried():
    result = verify(*pair(first_two, torch.randn(4, 3)), max_seconds=0)
    assert (result.tried, result.cut_short) == (({"n": 4},), {"n": "max_seconds"})


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_run_shows_a_bar_on_a_terminal_only(terminal, monkeypatch):
    model, program = pair(first_two, torch.randn(4, 3))
    delays = [1.1]
    model.register_forward_pre_hook(lambda *_: time.sleep(delays.pop() if delays else 0))
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    ek.verify(model, program, max_size=5)
    assert ("verify: " in stream.getvalue()) == terminal


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("progress", [True, False])
def test_progress_decides_whether_there_is_a_bar(progress, terminal, monkeypatch):
    model, program = pair(first_two, torch.randn(4, 3))
    delays = [0.2 if progress else 1.1]  # Long enough for a redraw, or for the default bar.
    model.register_forward_pre_hook(lambda *_: time.sleep(delays.pop() if delays else 0))
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    ek.verify(model, program, max_size=5, progress=progress)
    shown = stream.getvalue()
    assert ("verify: 1 sizes" in shown and "n=4" in shown) if progress else shown == ""


def test_without_a_time_limit_a_slow_model_is_searched_to_the_end(monkeypatch):
    model, program = pair(first_two, torch.randn(4, 3))
    everything = verify(model, program)
    calls = []  # Each call of the model seems to take a minute.
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(calls))
    assert ek.verify(model, program, max_size=200).cut_short == {"n": "max_seconds"}
    result = verify(model, program, max_seconds=None)
    assert (result.tried, result.cut_short) == (everything.tried, {})
    assert conditions(result) == {"n >= 2"}


def test_misuse():
    model, program = pair(first_two, torch.randn(4, 3))
    with pytest.raises(ek.UnsupportedError, match=r"call verify\(model, program\)"):
        ek.verify(program, model)
    with pytest.raises(ek.UnsupportedError, match="meta tensors, which have no values"):
        ek.verify(*pair(first_two, torch.empty(4, 3, device="meta")))
    other = ek.InputContract.from_program(pair(first_two, torch.randn(4, 3, 2))[1])
    with pytest.raises(ek.GraphError, match="does not fit the program's example: x: has 2 axes"):
        ek.verify(model, program, contract=other)
    for option in ("max_seconds", "max_bytes", "max_size", "rtol"):
        with pytest.raises(ek.UnsupportedError, match=f"{option} must be .* of 0 or more"):
            ek.verify(model, program, **{option: -1})
    for option in ("max_bytes", "max_size"):
        with pytest.raises(TypeError, match=f"{option} must be .* got None"):
            ek.verify(model, program, **{option: None})


def test_gpt2_has_a_position_limit_that_export_does_not_record():
    case = models.build("gpt2", layers=1)
    result = verify(case.model, case.export(), max_size=70)
    assert result.contract.inputs["input_ids"].max_shape == (None, 64)


def test_bert_needs_a_row_of_the_mask_for_each_row_of_ids():
    case = models.build("bert", layers=1)
    contract = verify(case.model, case.export(), max_size=9).contract
    call = case.inputs(30, 5)
    contract.check(**call)
    assert contract.violations(**call | {"attention_mask": call["attention_mask"][:29]})
