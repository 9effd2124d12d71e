import copy
import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.export import Dim

import exportkit as ek
from exportkit._program.dims import dim_names
from tests.support import models
from tests.support.generated import Recipe, Step, assert_same_calls, recipes
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples
from tests.support.sources import IN_DEPTH

both_tracers = pytest.mark.parametrize("strict", [False, True])


@both_tracers
def test_one_example_for_two_arguments(strict):
    x = torch.ones(1)
    model = module_of(lambda self, gain, losses: gain - losses[0] - self.kept, kept=x)
    program = ek.export(model, (x, [x]), strict=strict)
    assert type(program) is torch.export.ExportedProgram
    assert_sound(program)
    assert program.module()(torch.tensor([9.0]), [torch.tensor([2.0])]) == 6


@pytest.mark.slow
def test_t5_with_one_example_for_its_encoder_and_decoder():
    case = models.build("t5", layers=1)
    ids, other = torch.randint(models.VOCABULARY, (2, 2, 7))
    inputs = {"input_ids": ids, "decoder_input_ids": ids, "use_cache": False}
    program = ek.export(case.model, kwargs=inputs)
    assert_sound(program)
    inputs["decoder_input_ids"] = other
    assert_same(program.module()(**inputs), case.model(**inputs))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :7], lambda x: x[1:, ::2], lambda x: x.t(), lambda x: x[0].expand(3, -1)],
    ids=["sliced", "strided", "transposed", "expanded"],
)
def test_an_example_that_is_a_view(view):
    model = module_of(lambda self, ids: ids.t().contiguous().view(-1) + ids.reshape(-1))
    shapes = [(Dim.DYNAMIC, Dim.DYNAMIC)]
    program = ek.export(model, (view(torch.randn(4, 10)),), dynamic_shapes=shapes)
    assert_sound(program)
    ordinary = torch.randn(5, 12)
    assert_same(program.module()(ordinary), model(ordinary))


def test_the_examples_are_left_alone():
    x = torch.zeros(4)
    examples = {"xs": [x, x]}
    shapes = {"xs": [{0: Dim.AUTO}, None]}
    model = module_of(lambda self, xs: xs.pop().add_(1).sum() + xs[0])
    program = ek.export(model, kwargs=examples, dynamic_shapes=shapes)
    assert_sound(program)
    program.module()(**program.example_inputs[1])
    assert [id(item) for item in examples["xs"]] == [id(x)] * 2
    assert (x.tolist(), vars(x)) == ([0] * 4, {})
    assert shapes == {"xs": [{0: Dim.AUTO}, None]}


def test_channels_last_and_requires_grad_are_kept():
    image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    program = ek.export(torch.nn.ReLU(), (image,))
    assert_sound(program)
    (kept,), _ = program.example_inputs
    assert (kept.stride(), kept.requires_grad) == (image.stride(), True)


@both_tracers
def test_dim_names_survive_saving_and_decomposition(strict):
    seq = Dim("seq", max=64)
    shapes = {"x": {0: Dim("batch"), 1: seq}, "y": {0: 2 * seq}}
    model = module_of(lambda self, x, y: x + y.sum())
    examples = (torch.ones(2, 3), torch.ones(6))
    program = ek.export(model, examples, dynamic_shapes=shapes, strict=strict)
    assert_sound(program)
    loaded, decomposed = reloaded(program), program.run_decompositions()
    for variant in (program, loaded, decomposed, reloaded(decomposed)):
        sizes = variant.graph.find_nodes(op="placeholder")[0].meta["val"].shape
        assert [dim_names(variant)[str(size)] for size in sizes] == ["batch", "seq"]


def test_a_contract_names_the_dims_of_a_loaded_and_decomposed_program():
    shapes = [{0: Dim("seq", max=9)}]
    program = reloaded(ek.export(torch.nn.ReLU(), (torch.ones(3),), dynamic_shapes=shapes))
    assert_sound(program)
    assert list(ek.InputContract.from_program(program.run_decompositions()).dims) == ["seq"]


def guarded(first, *others):
    """Makes a guard on `first`, and code that reads the globals `device` and `inf`."""
    scale = torch.ones(1, device="cpu").clamp(max=math.inf) * (2 if first.shape[0] != 5 else 3)
    return sum((index * other for index, other in enumerate(others, 2)), first * scale)


@both_tracers
def test_parameters_that_are_keywords_in_lower_case(strict):
    model = module_of(lambda self, In, Self, *, Class: guarded(In, Self, Class))
    x, shapes = torch.ones(1), {"In": {0: Dim.DYNAMIC}}
    program = ek.export(
        model, (torch.ones(3), x), {"Class": x}, dynamic_shapes=shapes, strict=strict
    )
    assert_sound(program)
    assert str(ek.forward_signature(program)) == "(in_1, self_1, *, class_1)"
    assert program.graph_signature.user_inputs == ("in_1", "self_1", "class_1")
    assert program.module()(torch.ones(4), x, class_1=x).tolist() == [7] * 4
    with pytest.raises(AssertionError, match=r"in_1.size\(\)\[0\] != 5"):
        program.module()(torch.ones(5), x, class_1=x)


def test_keywords_that_are_no_parameter_names():
    model = module_of(lambda self, **inputs: guarded(inputs["class"], inputs["0"], inputs["a.b"]))
    inputs = {key: torch.randn(3) for key in ("class", "0", "a.b")}
    program = ek.export(model, kwargs=inputs)
    assert_sound(program)
    renamed = dict(zip(("class_1", "_0", "a_b"), inputs.values(), strict=True))
    assert_same(program.module()(**renamed), model(**inputs))


AWKWARD = st.sampled_from(
    [
        *("In", "in", "in_", "in_1", "Self", "self_", "0", "_0", "a.b", "a_b", "", "é", "ﬁ", "fi"),
        *("__x", "it's", "torch", "Torch", "device", "Device", "inf", "Inf", "pytree", "input"),
        *("rest_0", "x", "mul", "L", "args", "None", "fx_pytree", "__debug__"),
        *("rest", "X", "arg_In", "arg_in", "kwargs", "flat_args", "math", "add", "ones", "output"),
    ]
)


@examples(12)
@given(
    keys=st.lists(AWKWARD, min_size=1, max_size=4, unique=True),
    guarded_index=st.integers(0, 5),
    loaded=st.booleans(),
    in_depth=IN_DEPTH,
)
@example(keys=["In", "rest_0", "device"], guarded_index=1, loaded=True, in_depth=True)
def test_any_keywords_give_a_sound_program(keys, guarded_index, loaded, in_depth):
    def forward(self, x, /, *rest, **inputs):
        values = [x, *rest, *(inputs[key] for key in keys)]
        return guarded(values.pop(index), *values)

    def call(size, names):
        values = [torch.randn(size if at == index else 1) for at in range(len(keys) + 2)]
        return tuple(values[:2]), dict(zip(names, values[2:], strict=True))

    model, index = module_of(forward), guarded_index % (len(keys) + 2)
    x, rest, *others = ([Dim.DYNAMIC] if at == index else None for at in range(len(keys) + 2))
    shapes = {"x": x, "rest": [rest], "inputs": dict(zip(keys, others, strict=True))}
    program = ek.export(model, *call(3, keys), dynamic_shapes=shapes)
    assert "forward" not in vars(model)
    if in_depth:
        assert_sound(program)
    program = reloaded(program) if loaded else program
    names = list(ek.forward_signature(program).parameters)[2:]
    args, inputs = call(4, keys)
    renamed = dict(zip(names, inputs.values(), strict=True))
    assert_same(program.module()(*args, **renamed), model(*args, **inputs))
    args, renamed = call(5, names)
    with pytest.raises(AssertionError, match="!= 5"):
        program.module()(*args, **renamed)
    (violation,) = ek.InputContract.from_program(program).violations(*args, **renamed)
    assert violation.code == "guard"


EXAMPLES = {
    "one tensor twice": lambda x, y: (x, x if x.shape == y.shape else y),
    "slices of one tensor": lambda x, y: torch.cat([x, y]).split([len(x), len(y)]),
    "with gaps": lambda x, y: (torch.cat([x, x], 3)[..., ::2], y),
    "transposed": lambda x, y: (x.transpose(1, 3), y.transpose(1, 3)),
    "expanded": lambda x, y: (x[:1].expand(x.shape), y),
}


@examples(3)
@given(recipe=recipes(size=(1, 4)), layout=st.sampled_from(list(EXAMPLES)), in_depth=IN_DEPTH)
@example(recipe=Recipe((Step("add_"),), dims="batch"), layout="one tensor twice", in_depth=True)
def test_how_the_examples_lie_in_memory_does_not_matter(recipe, layout, in_depth):
    x, y, flag = recipe.inputs()
    args = (*EXAMPLES[layout](x, y), flag)
    model, before = recipe.model(), copy.deepcopy(args)
    program = recipe.export(lambda _, __, **options: ek.export(model, args, **options))
    assert_same(args, before)
    assert_same(dict(model.state_dict()), dict(recipe.model().state_dict()))
    if in_depth:
        assert_sound(program, like=recipe.export(ek.export))
    assert_same_calls(program.module(), recipe.model(), recipe)


def test_an_argument_named_like_a_builtin_survives_a_deep_copy():
    assert_sound(copy.deepcopy(ek.export(torch.nn.Linear(2, 2), (torch.ones(2),))))


@both_tracers
def test_guards_on_keyword_arguments(strict):
    model = module_of(lambda self, **inputs: inputs["x"] * (2 if inputs["x"].shape[0] != 5 else 0))
    shapes = {"x": {0: Dim.DYNAMIC}}
    program = ek.export(model, kwargs={"x": torch.ones(3)}, dynamic_shapes=shapes, strict=strict)
    assert_sound(program)
    assert program.module()(x=torch.ones(4)).tolist() == [2] * 4
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(x=torch.ones(5))


def test_the_model_is_as_it_was_after_a_failure():
    model = module_of(lambda self, **inputs: inputs["absent"])
    before = dict(vars(model))
    with pytest.raises(KeyError):
        ek.export(model, kwargs={"x": torch.ones(1)})
    assert vars(model) == before


def test_a_forward_that_is_set_on_the_instance_is_kept():
    model = torch.nn.Module()
    model.forward = forward = lambda **inputs: inputs["x"] + 1
    assert_sound(ek.export(model, kwargs={"x": torch.ones(1)}))
    assert model.forward is forward


def test_mistakes_are_named():
    @dataclass
    class Forgotten:
        x: int

    with pytest.raises(ek.InputError, match=r"input\[0\] is a Forgotten, .*register_dataclass"):
        ek.export(torch.nn.ReLU(), ([Forgotten(1)],))
    with pytest.raises(ek.InputError, match="input: missing argument"):
        ek.export(torch.nn.ReLU())
    with pytest.raises(ek.InputError, match=r"write \(x,\)"):
        ek.export(torch.nn.ReLU(), torch.ones(1))
    with pytest.raises(ek.UnsupportedError, match=r"must be an nn\.Module"):
        ek.export(torch.relu, (torch.ones(1),))


def test_constant_tensor_as_a_size_can_be_saved_and_loaded():
    model = module_of(lambda self, x: x.view(torch.div(4, 2, rounding_mode="trunc"), -1))
    assert_sound(ek.export(model, (torch.ones(4),)))


@pytest.mark.parametrize("mutates", [False, True])
def test_a_view_of_attention_can_be_decomposed(mutates):
    def forward(self, x):
        heads = x.view(*x.shape[:2], 2, 4).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        rows = mixed.transpose(1, 2).reshape(x.shape).contiguous().view(-1, 8)
        return (rows.add_(1), mixed) if mutates else rows

    x = torch.randn(3, 5, 8)
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = ek.export(module_of(forward), (x,), dynamic_shapes=shapes)
    assert_same(program.module()(x), forward(None, x))
    views = program.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default)
    assert len(views) == 1 + mutates
    if not mutates:
        assert_sound(program)
