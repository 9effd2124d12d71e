import copy
import pickle
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import exportkit as ek
from tests.observe import decoders
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples

FORMULAS = ["3", "a", "b", "a+b", "2*a", "b+1"]


def observed(model, calls, **limits):
    with ek.observe(model, **limits) as seen:
        for call in calls:
            model(**call) if isinstance(call, dict) else model(*call)
    return seen


@examples(5)
@given(st.lists(st.lists(st.sampled_from(FORMULAS), max_size=3), min_size=1, max_size=3))
def test_the_program_takes_the_calls_that_follow_the_same_formulas_and_no_others(shapes):
    shapes = [["a", "b"], *shapes]
    model = module_of(lambda self, first, *rest: sum((x.sum() for x in rest), first))

    def sizes(a, b):
        return [[eval(formula, {"a": a, "b": b}) for formula in shape] for shape in shapes]

    def call(sizes):
        return [torch.randn(shape) for shape in sizes]

    seen = observed(model, [call(sizes(a, b)) for a, b in [(2, 9), (5, 3), (1, 14), (7, 4)]])
    module, new = ek.checked_module(seen.export()), call(sizes(11, 1))
    assert_same(module(*new), model(*new))
    for index, shape in list(enumerate(shapes))[1:]:
        for axis in range(len(shape)):
            wrong = sizes(11, 6)
            wrong[index][axis] += 1
            assert module.contract.violations(*call(wrong))


class Decoder(nn.Module):
    def forward(self, x, cache=None, mask=None, scale=1.0):
        keys = x if cache is None or cache[0].shape == (0,) else torch.cat([cache[0], x], 1)
        weighted = keys if mask is None else keys * mask[..., None]
        return weighted.sum(1) * scale, [keys]


def decode(model, batch, prompt, empty, masked):
    cache, results = empty, []
    for step, length in enumerate([prompt, 1, 1]):
        x = torch.arange(batch * length * 2.0).view(batch, length, 2) + step
        mask = (torch.arange(prompt + step) != 1).expand(batch, -1)
        extras = {"mask": mask, "scale": 1.0} if masked else {}
        result, cache = model(x, cache, **extras)
        results.append(result)
    return results


@pytest.mark.parametrize("empty", [None, [torch.tensor([])]], ids=["None", "blank tensor"])
def test_one_program_takes_the_prompt_and_the_steps(empty, tmp_path):
    model = Decoder()
    with ek.observe(model) as seen:
        decode(model, 1, 4, empty, masked=False)
        decode(model, 2, 3, empty, masked=True)
    assert seen.dynamic_shapes == {
        "x": "batch seq _",
        "cache": "batch past _",
        "mask": "batch past+seq",
    }
    program = seen.export(dims={"batch": (1, 8)})
    assert_sound(program)
    torch.export.save(program, tmp_path / "decoder.pt2")
    module = ek.load(tmp_path / "decoder.pt2")
    for case in [(3, 7, empty, True), (3, 7, empty, False), (1, 1, empty, True)]:
        assert_same(decode(module, *case), decode(model, *case))
    contract = ek.InputContract.from_json(
        ek.InputContract.from_file(tmp_path / "decoder.pt2").to_json()
    )
    assert contract == module.contract and contract.dims["batch"].max == 8
    assert contract.sizes(torch.ones(2, 5, 2), empty) == {"batch": 2, "seq": 5, "past": 0}
    with pytest.raises(ek.InputError, match="mask"):  # This mask is for a longer cache.
        module(torch.ones(2, 1, 2), empty, mask=torch.ones(2, 4, dtype=torch.bool))


def test_verify_lets_a_model_change_a_cache_that_it_returns():
    def forward(self, x, cache):
        cache["k"] = torch.cat([cache["k"], x])
        return cache

    model = module_of(forward)
    seen = observed(model, [[torch.ones(n), {"k": torch.ones(5 - n)}] for n in (2, 3)])
    assert ek.verify(model, seen.export(), max_size=4).ok


@pytest.mark.long
def test_a_transformers_cache():
    decoders.test_a_shrunk_decoder("llama", layers=1)


def test_the_calls_and_the_model_are_as_without_it():
    def forward(self, x, depth=1):
        if not torch.is_tensor(x) or x.shape[0] == 9:
            raise KeyError
        self.count += 1
        return self(x.add_(1) + torch.rand(()), 0) if depth else x

    def run(model):
        torch.manual_seed(0)
        for refused in (torch.zeros(9), object()):
            with pytest.raises(KeyError):
                model(refused)
        return [model(torch.zeros(2)), model(torch.zeros(3))]

    model = module_of(forward, count=torch.zeros(()))
    twin, before = copy.deepcopy(model), repr(vars(model))
    with ek.observe(model) as seen:
        results = run(model)
    assert_same(results, run(twin), rtol=0, atol=0)
    assert [args[0].tolist() for args, _ in seen.calls] == [[0] * 2, [0] * 3]
    seen.export()
    assert repr(vars(model)) == before.replace("tensor(0.)", "tensor(4.)")


@pytest.mark.parametrize("limit", [{"max_calls": 2}, {"max_bytes": 40}])
def test_past_the_limit_only_shapes_are_kept(limit):
    seen = observed(nn.ReLU(), [[torch.ones(size)] for size in [(2, 2), (3, 2), (3, 5)]], **limit)
    assert len(seen.calls) == 2
    assert seen.dynamic_shapes == {"input": "batch input_1"}
    with pytest.raises(ek.InputError, match=r"refuses call 3\n\n.*\n.*axis 1 is 5"):
        seen.export(dynamic_shapes={"input": "rows _"})


def test_calls_from_threads_and_in_inference_mode():
    model = nn.Linear(2, 2)
    run = torch.inference_mode()(model)
    with ek.observe(model) as seen:
        threads = [threading.Thread(target=run, args=[torch.ones(n, 2)]) for n in range(1, 5)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
    assert len(seen.calls) == 4
    assert reloaded(seen.export()).module()(torch.ones(7, 2)).shape == (7, 2)


def test_a_copy_made_in_the_block_is_not_observed_and_keeps_no_hook():
    model = nn.ReLU()
    before = repr(vars(model))
    with ek.observe(model) as seen:
        twin = copy.deepcopy(model)
        second = copy.deepcopy(twin)
        twin(torch.ones(2)), model(torch.ones(3))
        with pytest.raises(ek.UnsupportedError, match="save it after the block"):
            pickle.dumps(model)
    assert [args[0].shape for args, _ in seen.calls] == [(3,)]
    assert [repr(vars(each)) for each in (model, twin, second)] == [before] * 3


@pytest.mark.parametrize("strict", [False, True])
def test_only_good_calls_of_the_user_count_toward_the_limit(strict):
    model = nn.Linear(2, 2)
    with ek.observe(model, max_calls=2) as seen:
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        model(torch.ones(2, 2))
        assert seen.dynamic_shapes == {}
        seen.export(strict=strict)
        model(torch.ones(3, 2))
    assert [len(args[0]) for args, _ in seen.calls] == [2, 3]
    assert seen.dynamic_shapes == {"input": "batch _"}


def test_an_axis_that_never_varied_can_be_named():
    seen = observed(nn.ReLU(), [[torch.ones(1, 2)], [torch.ones(1, 3)]])
    assert seen.dynamic_shapes == {"input": "_ input_1"}
    program = seen.export(dynamic_shapes={"input": "rows columns"})
    assert ek.checked_module(program)(torch.ones(5, 4)).shape == (5, 4)


X, Y = torch.ones(2), torch.ones(6)


def positions(x, at=None):
    return x + (torch.arange(x.shape[0]) if at is None else at)


def keeps(x, cache):
    cache["k"] = cache["k"] + x
    return x


@pytest.mark.parametrize(
    ("forward", "calls", "message"),
    [
        (lambda x: x, [], "no call of the model was seen"),
        (lambda x: x, [[X], [X.double()]], r"calls 2 and 1 .* x is f64\[2\] in one and f32\[2\]"),
        (lambda x: x, [[X], [X[None]]], "cannot be one program: x is"),
        (lambda x, y: x, [[X, True], [X, False]], "y is False in one and True in the other"),
        (lambda x, y=0.5: x, [[X], [X, 2.0]], "the first has the argument y"),
        (lambda x, y: x, [[X, [X]], [X, [X, 3]]], r"y\[1\] is 3 in one and missing"),
        (lambda x, y=None: x, [[X, Y], [X]], "refuses call 2"),
        (lambda x: x * 2 if x.shape[0] > 4 else x, [[X], [Y]], "refuses call 2"),
        (
            lambda x, y=None: x + 5 if y is None else x * y,
            [[X, X.long()], [X]],
            "call 2 .* differs",
        ),
        (positions, [[X[:1]], [Y, torch.arange(6)]], "on call . .*the program differs"),
        (keeps, [[X, {"k": X}]], r"new tensor in cache\['k'\] and does not return it"),
        (lambda x, y: x, [[X, threading.Lock()]], "y is a lock"),
    ],
)
def test_calls_that_cannot_be_one_program(forward, calls, message):
    model = nn.Module()
    model.forward = forward
    seen = observed(model, calls)
    with pytest.raises(ek.InputError, match=message):
        seen.export()
