"""Methods as modules, and modules as inputs."""

import pytest
import torch
from torch import nn
from torch._export import utils
from torch.utils import _pytree as pytree

from exportkit import compat
from tests.compat.support import both, outcome, outline
from tests.support.programs import assert_same, module_of, reloaded

X = torch.randn(2, 3)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.total = nn.Parameter(torch.randn(3)), nn.Buffer(torch.zeros(3))

    def write(self, x):
        return self.total.add_(x.sum(0)) * self.gain

    def read(self, x):
        return x + self.total


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Counter()

    def write(self, x):
        return self.inner.write(x)

    def read(self, x):
        return self.inner.read(x)


@pytest.mark.parametrize("strict", [False, True])
def test_a_method_exports_as_with_torch(strict):
    model = Counter()
    theirs, ours = (
        torch.export.export(helpers.wrap_method(model.read), (X,), strict=strict)
        for helpers in (utils, compat)
    )
    assert outline(ours) == outline(theirs)


@pytest.mark.parametrize("cls", [Counter, Nested])
def test_saved_methods_share_their_state_again(cls):
    model = cls()
    programs = [torch.export.export(compat.wrap_method(m), (X,)) for m in (model.write, model.read)]
    assert list(programs[0].state_dict) == list(model.state_dict())
    write, read = (reloaded(program).module() for program in programs)
    compat.sync_state(write, read)
    assert_same(write(X), model.write(X))
    assert_same(read(X), model.read(X))


def test_a_buffer_that_only_the_second_program_has_is_kept():
    scale = nn.Buffer(torch.full((), 2.0), persistent=False)
    first = module_of(lambda self, x: x + 1)
    second = torch.export.export(module_of(lambda self, x: x * self.scale, scale=scale), (X,))
    modules = torch.export.export(first, (X,)).module(), second.module()
    compat.sync_state(*modules)
    assert_same(modules[1](X), X * 2)


@both
def test_what_is_no_method_or_module(helpers):
    for wrong in (len, Counter(), Counter.read):
        assert outcome(helpers.wrap_method, wrong) is AssertionError
    assert outcome(helpers.sync_state, Counter(), 3) is AssertionError
    assert outcome(helpers.register_module_as_pytree_input_node, dict) is AssertionError
    assert outcome(helpers.deregister_module_as_pytree_input_node, Counter) is KeyError


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight, self.shift = self.first.weight, nn.Buffer(torch.randn(3))

    def forward(self, x):
        return self.second(self.first(x)) + self.shift


@pytest.mark.filterwarnings("ignore:.*_register_pytree_node` is deprecated")
def test_a_module_as_an_input():
    model, example, other = module_of(lambda self, x, m: m(x) + x), Adapter(), Adapter()
    weights, saved = list(example.parameters()), []
    for helpers in (utils, compat):
        helpers.register_module_as_pytree_input_node(Adapter)
        try:
            program = torch.export.export(model, (X, example))
            assert_same(program.module()(X, other), model(X, other))
            text = pytree.treespec_dumps(program.call_spec.in_spec)
            assert pytree.treespec_loads(text) == program.call_spec.in_spec
            saved.append((text, str(program.graph_signature), str(program.graph)))
            doubled = pytree.tree_map(lambda x: x * 2, example)
            assert doubled.first.weight is doubled.second.weight
            assert_same(doubled.shift, example.shift * 2)
            program.example_inputs = None
            assert_same(reloaded(program).module()(X, other), model(X, other))
        finally:
            helpers.deregister_module_as_pytree_input_node(Adapter)
            pytree.treespec_loads.cache_clear()
        assert pytree.tree_leaves(example) == [example]
    assert saved[0] == saved[1]
    assert all(old is new for old, new in zip(weights, example.parameters(), strict=True))


def test_key_paths_read_as_torchs():
    paths = pytree.tree_flatten_with_path(((1, {"a": [2]}), {"mask": (3,), "it's": 4}))[0]
    for path in (*(path for path, _ in paths), (pytree.MappingKey("x"),)):
        assert outcome(compat.get_keystr, path) == outcome(utils.get_keystr, path)
