"""An argument of the wrong type is a `TypeError` that names it, in every public function."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import exportkit as ek
import exportkit.testing

X = torch.ones(2)


class Junk:
    """Has none of the methods that any argument needs."""


def good_arguments():
    """A value that fits, for each name that a parameter without a default has."""
    model = nn.Linear(2, 2)
    program, graph_module = ek.export(model, (X,)), fx.symbolic_trace(nn.Sequential(model))
    contract = ek.InputContract.from_program(program)
    _, call, _ = graph_module.graph.nodes
    return {
        **dict.fromkeys(("model", "module"), model),
        **dict.fromkeys(("program", "source", "subject"), program),
        **dict.fromkeys(("old", "new"), call),
        **dict.fromkeys(("fails", "backend", "is_boundary", "at"), lambda *args: True),
        **dict.fromkeys(("pattern", "replacement", "supported"), lambda x: x.sin()),
        "graph_module": graph_module,
        "other": program,
        "nodes": [],
        "node": program.graph.output_node(),
        "contract": contract,
        "runtime": model,
        "args": (X,),
        "name": "bias",
        "value": X,
        "metadata": {},
        "text": contract.to_json(),
        "path": Path(__file__).parent / "contract/saved/contract-1.json",
    }


def sample(contract, sizes=None, seed=0):
    return contract.sample(sizes, seed=seed)


FUNCTIONS = [
    *(value for name in ek.__all__ if inspect.isfunction(value := getattr(ek, name))),
    *(ek.InputContract.from_program, ek.InputContract.from_json, ek.InputContract.from_file),
    exportkit.testing.inputs,
]
# Any value is true or false, and torch itself reads its own options.
TAKE_ANYTHING = {
    "strict",
    "values",
    "prepack",
    "retype",
    "persistent",
    "progress",
    "channels_last",
    "release_weights",
}
CASES = [
    *(
        (function, name)
        for function in FUNCTIONS
        for name in inspect.signature(function).parameters
        if name not in {*TAKE_ANYTHING, "torch_options"}
    ),
    (sample, "sizes"),
    (sample, "seed"),
]
# The error of ours that the first release raised, by argument or by function and argument.
RELEASED = {
    TypeError: "from_file.name load.name observe.max_calls observe.max_bytes "
    "compare.args compare.kwargs summarize.sizes",
    ek.GraphError: "name value kind",
    ek.InputError: "args kwargs dynamic_shapes backend fails max_calls max_step sizes seed "
    "minify.max_seconds",
    ek.RegistrationError: "cls static aliases register_dataclass.name register_class.name",
    ek.UnsupportedError: "model module subject rtol atol max_seconds max_bytes max_size "
    "checked_module.program verify.program from_program.program inputs.contract",
}
ERROR_FOR = {key: error for error, keys in RELEASED.items() for key in keys.split()}


@pytest.mark.parametrize(("function", "name"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_a_wrong_type_is_named(function, name):
    good = good_arguments() | ({"name": "fresh"} if function is ek.add_state_ else {})
    if function is ek.diff:
        good |= dict.fromkeys(("old", "new"), good["contract"])
    parameters = inspect.signature(function).parameters.values()
    given = {p.name: good[p.name] for p in parameters if p.name in good}
    with pytest.raises(TypeError, match=rf"\b{name}\b") as raised:
        function(**given | {name: Junk()})
    released = ERROR_FOR.get(f"{function.__name__}.{name}", ERROR_FOR.get(name, TypeError))
    assert isinstance(raised.value, released)


@pytest.mark.parametrize("function", [f for f, name in CASES if name == "program"])
def test_a_model_in_the_place_of_a_program(function):
    good = good_arguments()
    parameters = inspect.signature(function).parameters.values()
    given = {p.name: good[p.name] for p in parameters if p.default is p.empty}
    with pytest.raises(TypeError, match=r"program must be an ExportedProgram.*but got a Linear"):
        function(**given | {"program": good["model"]})
