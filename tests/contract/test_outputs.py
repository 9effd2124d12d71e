"""What a contract knows of outputs and mutations, held to what real calls do."""

import json
import pickle
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from torch.export import Dim
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.contract.support import (
    DYNAMIC,
    contract_in,
    contract_of,
    every_finish,
    every_form,
    from_archive,
)
from tests.support import models
from tests.support.generated import on_tour, recipes
from tests.support.programs import module_of
from tests.support.properties import examples


def described(contract):
    return {path: str(spec) for path, spec in contract.outputs.items()}


def assert_outputs_fit(contract, result, sizes):
    leaves = pytree.tree_leaves_with_path(result)
    assert [f"output{pytree.keystr(path)}" for path, _ in leaves] == list(contract.outputs)
    for (_, tensor), spec in zip(leaves, contract.outputs.values(), strict=True):
        shape = [
            actual if size == "?" else eval(str(size), {}, sizes)
            for size, actual in zip(spec.shape, tensor.shape, strict=True)
        ]
        assert (spec.dtype, spec.device, shape) == (tensor.dtype, tensor.device, [*tensor.shape])


@every_form
def test_each_kind_of_output(form):
    def forward(self, x):
        rows = x.shape[0]
        return {"twice": torch.cat([x, x]), "rest": (x.sum(1) > 0, rows, 3, None, x[0].nonzero())}

    contract = contract_in(form, forward, torch.ones(3, 4), shapes=[{0: DYNAMIC}])
    contract = contract.rename({next(iter(contract.dims)): "n"})
    assert described(contract) == {
        "output['twice']": "f32[2*n, 4]",
        "output['rest'][0]": "bool[n]",
        "output['rest'][1]": "int n",
        "output['rest'][2]": "3",
        "output['rest'][3]": "None",
        "output['rest'][4]": "i64[?, 1]",
    }
    assert "i64[?, 1]    cpu  ? depends on data" in str(contract)
    spec = contract.outputs["output['rest'][4]"]
    assert (spec.min_shape, spec.max_shape) == ((0, 1), (None, 1))


@ek.register_dataclass(name="outputs.Scores")
@dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


def test_a_dataclass_and_a_derived_dim():
    model = module_of(lambda self, x: Scores(x[::2] * 2))
    program = ek.export(model, (torch.ones(6),), dynamic_shapes=[[2 * Dim("half", max=8)]])
    for contract in (ek.InputContract.from_program(program), from_archive(program)):
        assert described(contract)["output.logits"] == "f32[half]"
        assert contract.outputs["output.logits"].max_shape == (8,)


@pytest.mark.parametrize("name", models.CASES)
def test_real_models_return_what_their_contracts_say(name):
    case = models.build(name, layers=1)
    program = case.export(export=ek.export)
    contract = ek.InputContract.from_program(program)
    for seed in range(3):
        _, kwargs = contract.sample(seed=seed)
        assert_outputs_fit(contract, case.model(**kwargs), contract.sizes(**kwargs))
    for stored in (from_archive(program), ek.InputContract.from_json(contract.to_json())):
        assert stored.outputs == contract.outputs
        assert stored == contract


@examples(1)
@on_tour()
@given(recipe=recipes())
def test_generated_programs_return_and_write_what_their_contracts_say(recipe):
    contract = ek.InputContract.from_program(recipe.export(ek.export))
    stored = json.loads(contract.to_json())
    for seed, sizes in enumerate([(2, 4), (5, 3)]):
        model, inputs = recipe.model(), recipe.inputs(*sizes, seed=seed)
        tensors = dict(zip(contract.inputs, inputs, strict=True))
        state = dict(model.named_parameters()) | dict(model.named_buffers())
        before = {name: tensor.clone() for name, tensor in (tensors | state).items()}
        assert_outputs_fit(contract, model(*inputs), contract.sizes(*inputs))
        changed = {x for x, tensor in (tensors | state).items() if not tensor.equal(before[x])}
        assert changed & tensors.keys() <= set(stored["mutated_inputs"])
        assert changed & state.keys() <= set(stored["mutated_state"]) or recipe.tie != "none"


@every_finish
def test_the_printed_contract_says_what_a_call_mutates(finish):
    def forward(self, x, cache, scale):
        cache["keys"][1:].add_(x[1:] * scale)
        self.calls.add_(1)
        return (x + self.offset).mul_(2)

    model = module_of(forward)
    model.calls, model.offset = (torch.nn.Buffer(torch.zeros(())) for _ in range(2))
    example = torch.ones(3), {"keys": torch.ones(3), "values": torch.ones(3)}, torch.ones(3)[1:]
    program = finish(ek.export(model, example))
    for contract in (ek.InputContract.from_program(program), from_archive(program)):
        assert str(contract).endswith(
            "Outputs\n"
            "  output  f32[3]  cpu\n"
            "Mutates\n"
            "  cache['keys']  an input\n"
            "  calls          in the model"
        )


def test_a_version_1_file_does_not_know_its_outputs():
    document = json.loads(contract_of(lambda self, x: x + 1, torch.ones(2)).to_json())
    later = list(document)[list(document).index("values") :]
    first = {key: value for key, value in document.items() if key not in later} | {"version": 1}
    contract = ek.InputContract.from_json(json.dumps(first))
    assert contract.outputs is None
    assert str(contract).endswith("Outputs\n  not known")
    assert ek.InputContract.from_json(contract.to_json()) == contract


def test_equal_contracts_hash_alike_and_survive_storing():
    def contract(rows=3, most=8, forward=lambda self, x: x + 1):
        shapes = [[Dim("n", min=1, max=most)]]
        return contract_of(forward, torch.ones(rows), shapes=shapes)

    first = contract()
    stored = ek.InputContract.from_json(first.to_json()), pickle.loads(pickle.dumps(first))
    assert {first, contract(rows=5), first.restrict(), *stored} == {first}
    others = [
        contract(most=9),
        contract(forward=lambda self, x: x.sum()),
        contract(forward=lambda self, x: x.add_(1)),
        first.rename({"n": "m"}),
        first.restrict(conditions=["n % 2 == 0"]),
        ek.InputContract.from_json(first.to_json(), strict=True),
        first.to_json(),
    ]
    assert first not in others
    assert len(set(others)) == len(others)


def test_sizes_takes_any_spelling_and_refuses_a_bad_call():
    shapes = [[2 * Dim("half", max=8)], DYNAMIC]
    program = ek.export(
        module_of(lambda self, x, n: x * n), (torch.ones(4), 3), dynamic_shapes=shapes
    )
    contract = ek.InputContract.from_program(program)
    contract = contract.rename({contract.inputs["n"].value: "n"})
    assert contract.sizes(n=7, x=torch.ones(10)) == {"half": 5, "n": 7}
    with pytest.raises(ek.InputError, match="for a whole number half"):
        contract.sizes(torch.ones(5), 7)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.einsum("ij->ji", x),
        lambda x: torch.broadcast_tensors(x * 2, x)[1],
        lambda x: torch.broadcast_tensors(x * 2, x)[0],
        lambda x: x.t().contiguous(),
        lambda x: x.view(-1).unsqueeze_(0) * 2,
        lambda x: x.view(-1).unsqueeze_(0),
    ],
)
def test_a_write_through_a_view_is_listed_exactly_if_eager_makes_it(view):
    x = torch.zeros(3, 4)
    view(x).add_(1)
    contract = contract_of(lambda self, x: view(x).add_(1) * 2, torch.zeros(3, 4))
    assert ("Mutates" in str(contract)) == bool(x.any())


@every_finish
@pytest.mark.parametrize("part", [torch.squeeze, lambda x: x[:2], lambda x: x.diagonal(2)])
def test_shapes_that_torch_assumed_are_marked(part, finish):
    program = finish(
        ek.export(
            module_of(lambda self, x: part(x) * 2),
            (torch.ones(3, 4),),
            dynamic_shapes=[{0: DYNAMIC}],
        )
    )
    for contract in (ek.InputContract.from_program(program), from_archive(program)):
        contract = contract.rename({next(iter(contract.dims)): "n"})
        assert "These shapes are only known if n >= 2." in str(contract)
        assert "only known" not in str(contract.restrict(dims={"n": (2, None)}))
