"""What a model does to its arguments and its state, and its program does not."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.support.programs import module_of, reloaded

X = torch.tensor([1.0, 2.0])
WRITTEN = "is written by the model, but not by the program"


@ek.register_dataclass
@dataclass
class History:
    rows: torch.Tensor
    more: list


def stateful(write):
    def forward(self, x):
        result = x + self.count + self.weight
        write(self, x)
        return result

    return module_of(
        forward,
        count=nn.Buffer(torch.full((), 1e6)),
        unread=nn.Buffer(torch.zeros(2), persistent=False),
        weight=nn.Parameter(torch.ones(2)),
        plain=torch.zeros(2),
        listed=[torch.zeros(2)],
        record=SimpleNamespace(total=torch.zeros(2)),
    )


def values_of(model):
    tensors = [*model.parameters(), *model.buffers(), model.plain, *model.listed]
    return [(id(x), x.tolist()) for x in (*tensors, model.record.total)]


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (lambda s, x: s.count.add_(1), "self.count"),  # Far less than the tolerance.
        (lambda s, x: setattr(s, "count", s.count + 1), "self.count"),
        (lambda s, x: setattr(s, "unread", torch.cat([s.unread, x])), "self.unread"),
        (lambda s, x: s.weight.mul_(2), "self.weight"),
        (lambda s, x: s.weight.data.mul_(2), "self.weight"),
        (lambda s, x: setattr(s.weight, "data", s.weight.data * 2), "self.weight"),
        (lambda s, x: s.plain.numpy().fill(3), "self.plain"),
        (lambda s, x: s.listed[0].add_(x), "self.listed (tensor 0)"),
        (lambda s, x: s.record.total.add_(x), "self.record (tensor 0)"),
    ],
)
def test_a_write_that_only_the_model_makes_is_a_mismatch_and_is_undone(write, path):
    model = stateful(write)
    before = values_of(model)
    (mismatch,) = ek.verify(model, ek.export(stateful(lambda s, x: None), (X,))).mismatches
    assert (mismatch.path, mismatch.message) == (path, f"{path} {WRITTEN}")
    assert values_of(model) == before


@pytest.mark.parametrize("weight", [lambda s: s.weight, lambda s: s.weight.data])
def test_a_weight_that_is_written_at_one_size(weight):
    model = stateful(lambda s, x: weight(s).mul_(2) if len(x) == 3 else None)
    before, shapes = values_of(model), [{0: Dim("n", min=1, max=4)}]
    program = ek.export(stateful(lambda s, x: None), (torch.ones(2, 2),), dynamic_shapes=shapes)
    assert [each.sizes for each in ek.verify(model, program).mismatches] == [{"n": 3}]
    assert values_of(model) == before


@pytest.mark.parametrize("form", [lambda p: p, reloaded, lambda p: p.run_decompositions()])
def test_writes_that_both_make_agree_under_any_name(form):
    model = stateful(lambda s, x: (s.count.add_(1), s.unread.add_(x)))
    program = form(ek.export(model, (X,)))
    assert ek.verify(model, program).ok
    assert ek.verify(nn.Sequential(model), program).ok


def test_a_write_under_another_name_that_only_the_program_makes():
    program = ek.export(stateful(lambda s, x: s.count.mul_(2)), (X,))
    (mismatch,) = ek.verify(nn.Sequential(stateful(lambda s, x: None)), program).mismatches
    assert mismatch.message.startswith("in a second call, output is off")


def test_an_attribute_is_a_mismatch_if_the_next_call_reads_it():
    def forward(self, x):
        self.last, self.calls = x.shape, self.calls + 1
        return x * self.calls if self.reads else x + 0

    for reads in (False, True):
        model = module_of(forward, calls=0, last=None, reads=reads)
        result = ek.verify(model, ek.export(copy.deepcopy(model), (X,)))
        assert (result.ok, model.calls) == (not reads, 0)
    assert result.mismatches[0].message.startswith("in a second call, output is off by")


def editing(edit):
    def forward(self, x, history, extras):
        result = x + history.rows.sum() + history.more[0] + extras["a"]
        edit(x, history, extras)
        return result

    return module_of(forward), (X, History(X + 1, [X + 2]), {"a": X + 3})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x, h, e: setattr(h, "rows", torch.cat([h.rows, x])), "history.rows is replaced"),
        (lambda x, h, e: setattr(h, "rows", h.rows + 1), "history.rows is replaced"),
        (lambda x, h, e: setattr(h, "rows", None), "history.rows is replaced"),
        (lambda x, h, e: h.more.append(x), "history.more[1] is added"),
        (lambda x, h, e: e.update(a=x), "extras['a'] is replaced"),
        (lambda x, h, e: e.update(steps=1), "extras['steps'] is added"),
        (lambda x, h, e: e.pop("a"), "extras['a'] is removed"),
    ],
)
def test_an_edit_of_an_argument_is_reported(edit, message):
    model, args = editing(edit)
    message += " by the model, but not by the program"
    assert ek.verify(model, ek.export(model, args)).mismatches[0].message == message
    draft = ek.draft_export(model, args)
    (finding,) = draft.findings
    assert message in finding.message
    assert "its writes differ" in str(draft)
    assert draft.program.module()(*copy.deepcopy(args)).equal(model(*copy.deepcopy(args)))
    assert (args[1].rows.tolist(), len(args[1].more), list(args[2])) == ([2, 3], 1, ["a"])


@pytest.mark.parametrize(
    "edit", [lambda x, h, e: h.rows.add_(x), lambda x, h, e: setattr(h, "rows", h.rows.clone())]
)
def test_an_edit_that_leaves_both_with_the_same_values_is_not(edit):
    model, args = editing(edit)
    assert ek.verify(model, ek.export(model, args)).ok
    assert ek.draft_export(model, args).ok


@pytest.mark.parametrize("name", ["count", "weight"])
def test_a_draft_reports_a_write_that_the_trace_lost(name):
    def write(self, x):
        try:
            getattr(self, name).detach().numpy()[...] += 1
        except RuntimeError:  # A traced tensor has no memory.
            return

    model = stateful(write)
    before = values_of(model)
    draft = ek.draft_export(model, (X,))
    (finding,) = draft.findings
    assert f"self.{name} {WRITTEN}" in finding.message
    assert values_of(model) == before
    assert draft.program.module()(X).equal(model(X))


def test_a_draft_whose_result_is_wrong_as_well_has_no_program():
    def forward(self, x, history):
        history.rows = history.rows + x
        return x + 1 if type(x) is torch.Tensor else x + 2

    draft = ek.draft_export(module_of(forward), (X, History(X + 1, [])))
    assert (draft.ok, draft.program) == (False, None)


def test_an_output_that_differs_on_purpose_excuses_no_other_difference():
    def forward(self, x, history):
        history.rows = history.rows + x
        return x + 1 if torch.compiler.is_exporting() else x + 2

    (finding,) = ek.draft_export(module_of(forward), (X, History(X + 1, []))).findings
    assert "history.rows is replaced" in finding.message
