"""Whole models: every call gives eager's result or is refused, and none that would run is."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.limits.support import FORMS, Judge, contract_of, ends, section
from tests.support import architectures
from tests.support.architectures import POSITIONS, VOCABULARY

# DeBERTa reads the length of a slice from a tensor, so the graph does not show its size.
UNPROVEN = {"deberta"}


def changed(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


def hold_to_the_stock_program(name):
    model = architectures.build(name)
    judge = Judge(model, architectures.exported(name, model))
    good = architectures.call(name)
    for key in (key for key in good if key.endswith("ids")):
        assert ends(judge.contract, key) == (0, VOCABULARY - 1)
        for value in (-1, 0, VOCABULARY - 1, VOCABULARY):
            runs = judge.runs(**{**good, key: changed(good[key], value)})
            assert runs == (0 <= value < VOCABULARY)
    for length in range(POSITIONS - 3, POSITIONS + 4):
        long = architectures.call(name, length=length)
        # Without padding, the safe conditions are as wide as they can be.
        assert judge.runs(**long) == (not judge.contract.violations(**long))
        long["input_ids"][:, 9:], long["attention_mask"][:, 9:] = 1, 0
        judge.runs(**long)
        if "decoder_input_ids" in good:
            judge.runs(**{**good, "decoder_input_ids": torch.full((2, length), 5)})
    three = architectures.call(name, batch=3)
    for shape in ((2, 7), (4, 7), (3, 6), (3, 8)):
        judge.runs(**{**three, "attention_mask": torch.ones(shape, dtype=torch.int64)})
    args, kwargs = judge.contract.sample()
    judge.module(*args, **kwargs)
    assert bool(judge.contract.unproven) == (name in UNPROVEN)


@pytest.mark.long
@pytest.mark.parametrize("name", ["roberta", "gpt2", "opt", "bart"])
def test_an_architecture(name):
    hold_to_the_stock_program(name)


def hold_forms_to_one_answer(name):
    # torch cannot decompose its own export of GPT-2.
    program = architectures.exported(name, architectures.build(name), ek.export)

    def answer(contract):
        titles = ("Dims", "Conditions", "Elements", "Safe conditions")
        lines = [line for title in titles for line in section(contract, title)]
        limits = {line.partition(" (the")[0].partition(" (a")[0] for line in lines}
        return limits, len(contract.unproven)

    live = answer(contract_of(program))
    for form in ("loaded", "decomposed", "frozen", "deduplicated"):
        assert answer(contract_of(FORMS[form](program))) == live, form


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert", pytest.param("mpnet", marks=pytest.mark.slow)])
def test_every_form_of_a_program_has_the_same_limits(name):
    hold_forms_to_one_answer(name)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(50, 4, mode="sum")
        self.fields = nn.ModuleList(nn.Embedding(rows, 4) for rows in (30, 5))

    def forward(self, history, offsets, features):
        fields = sum(table(features[:, column]) for column, table in enumerate(self.fields))
        return self.items(history, offsets) * fields


@pytest.mark.parametrize("form", ["live", "decomposed"])
def test_a_recommender(form):
    good = {
        "history": torch.tensor([4, 9, 1, 7, 7]),
        "offsets": torch.tensor([0, 2, 3]),
        "features": torch.tensor([[29, 0], [3, 4], [0, 1]]),
    }
    batch = {0: Dim("batch", min=1)}
    shapes = {"history": {0: Dim("items", min=1)}, "offsets": batch, "features": batch}
    model = Recommender()
    program = FORMS[form](ek.export(model, (), good, dynamic_shapes=shapes))
    assert section(contract_of(program), "Elements") == [
        "history between 0 and 49 (the rows of items.weight)",
        "offsets between 0 and items, rising from 0 (the offsets into history)",
        "features[:, 0] between 0 and 29 (the rows of fields.0.weight)",
        "features[:, 1] between 0 and 4 (the rows of fields.1.weight)",
    ]
    judge = Judge(model, program)
    judge.contract.check(**good)
    assert ends(judge.contract, "features") == (0, 4)
    for key, first, last in (("history", 0, 49), ("features", 0, 4), ("offsets", 2, 5)):
        for value in (-1, first, last, last + 1):
            call = {**good, key: changed(good[key], value)}
            if (key, value) != ("offsets", -1):
                assert judge.runs(**call) == (first <= value <= last)
    assert not judge.runs(**{**good, "offsets": torch.tensor([1, 2, 3])})
    # With other modes, torch reads outside the tensor for offsets that fall.
    with pytest.raises(ek.InputError, match=r"element \[2\] is 1, but offsets must start at 0"):
        judge.module(**{**good, "offsets": torch.tensor([0, 3, 1])})
    for seed in range(5):
        assert judge.runs(**judge.contract.sample(seed=seed)[1])
    assert ek.verify(model, program, max_size=20).ok


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, edge_index):
        source, target = edge_index
        return torch.zeros_like(x).index_add_(0, target, self.linear(x)[source])


@pytest.mark.parametrize("form", ["live", "decomposed"])
def test_a_graph_network(form):
    good = {"x": torch.randn(5, 4), "edge_index": torch.tensor([[0, 1, 4], [1, 2, 0]])}
    shapes = {"x": {0: Dim("nodes")}, "edge_index": {1: Dim("edges")}}
    model = GraphConvolution()
    program = FORMS[form](ek.export(model, (), good, dynamic_shapes=shapes))
    assert ends(contract_of(program), "edge_index") == (0, "nodes - 1")
    judge = Judge(model, program)
    for nodes in (3, 9):
        for row in (0, 1):
            for value in (-nodes - 1, -nodes, -1, 0, nodes - 1, nodes):
                edges = torch.tensor([[0, 1], [2, 0]])
                edges[row, 1] = value
                runs = judge.runs(x=torch.randn(nodes, 4), edge_index=edges)
                assert runs == (0 <= value < nodes) or -nodes <= value < 0
    assert ek.verify(model, program, max_size=20).ok


class CachedLlama(nn.Module):
    """A decoder that writes its keys and values into buffers, at `cache_position`."""

    def __init__(self):
        super().__init__()
        self.model = architectures.build("llama")
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(2, 1, 4, 16, 8))

    def forward(self, input_ids, cache_position):
        def update(keys, values, layer, *_, **__):
            self.keys[layer].index_copy_(2, cache_position, keys)
            self.values[layer].index_copy_(2, cache_position, values)
            return self.keys[layer], self.values[layer]

        cache = hf.DynamicCache()
        cache.update = update
        mask = (torch.arange(16) <= cache_position[:, None])[None, None]
        return self.model(
            input_ids, mask, cache_position[None], past_key_values=cache
        ).last_hidden_state


@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_a_static_cache():
    good = {"input_ids": torch.tensor([[5, 6, 7]]), "cache_position": torch.arange(3)}
    seq = Dim("seq", min=1, max=16)
    shapes = {"input_ids": {1: seq}, "cache_position": {0: seq}}
    with torch.no_grad():
        program = ek.export(CachedLlama(), (), good, dynamic_shapes=shapes)
    assert ends(contract_of(program), "cache_position") == (0, 15)
    judge = Judge(CachedLlama(), program)
    for position in (0, 15, 16, -1):
        before = judge.module.keys.clone()
        runs = judge.runs(input_ids=torch.tensor([[9]]), cache_position=torch.tensor([position]))
        assert runs == (0 <= position < 16)
        assert torch.equal(judge.module.keys, before) == (not runs)
