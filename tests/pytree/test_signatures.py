import inspect
from inspect import Parameter, Signature

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.jit._script import script
from torch.jit._trace import trace

import exportkit as ek
from tests.support.programs import assert_sound, module_of, reloaded
from tests.support.properties import examples

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class Scale(torch.nn.Module):
    def forward(self, x, factor: int = 2, *, shift: float):
        return x * factor + shift


class Add(torch.nn.Module):
    def forward(self, x, y=1):
        return x + y


@st.composite
def signatures(draw):
    kinds = sorted(draw(st.lists(st.sampled_from([0, 1, 1, 3]), max_size=4)))
    first_default = draw(st.integers(0, 4))
    parameters = []
    for index, (name, kind) in enumerate(zip("abcd", kinds, strict=False)):
        optional = draw(st.booleans()) if kind == 3 else index >= first_default
        parameters.append(Parameter(name, kind, default=None if optional else Parameter.empty))
    variadic = {"rest": Parameter.VAR_POSITIONAL, "options": Parameter.VAR_KEYWORD}
    parameters += [Parameter(name, kind) for name, kind in variadic.items() if draw(st.booleans())]
    return Signature(sorted(parameters, key=lambda parameter: parameter.kind))


@examples(300)
@given(signatures(), st.integers(0, 4), st.sets(st.sampled_from([*"abcd", "rest"]), max_size=3))
def test_binding_agrees_with_python(signature, count, keys):
    namespace = {}
    exec(f"def forward{signature}: return locals()", namespace)
    module = module_of(staticmethod(namespace["forward"]))
    assert ek.forward_signature(module) == signature
    args, kwargs = tuple(range(count)), {key: key for key in sorted(keys)}
    try:
        received = module.forward(*args, **kwargs)
    except TypeError:
        with pytest.raises(ek.InputError):
            ek.bind_inputs(module, args, kwargs)
    else:
        given = [
            (n, received[n]) for n in signature.parameters if received[n] not in (None, (), {})
        ]
        assert list(ek.bind_inputs(module, args, kwargs).items()) == given


def test_every_problem_is_named():
    with pytest.raises(ek.InputError) as raised:
        ek.bind_inputs(Scale(), (1, 2, 3), {"x": 1, "shfit": 1})
    assert str(raised.value).splitlines() == [
        "the arguments do not fit forward(x, factor=2, *, shift)",
        "  args[2]: unexpected argument; at most 2 can be given by position",
        "  x: given both by position and by keyword",
        "  shfit: unexpected argument; did you mean shift?",
        "  shift: missing argument",
    ]
    assert {violation.code for violation in raised.value.violations} == {"signature"}


def test_a_scripted_module():
    module = script(Scale())
    assert str(ek.forward_signature(module)) == "(x, factor=2, *, shift)"
    assert ek.bind_inputs(module, [1], {"shift": 3}) == {"x": 1, "shift": 3}


def test_a_traced_module():
    module = trace(Add(), (torch.ones(1), torch.ones(1)))
    assert ek.bind_inputs(module, (1,), {"y": 2}) == {"x": 1, "y": 2}
    with pytest.raises(ek.InputError, match="y: missing"):
        ek.bind_inputs(module, (1,))


def test_a_graph_module_and_a_compiled_module():
    for module in (torch.fx.symbolic_trace(Add()), torch.compile(Add(), backend="eager")):
        assert ek.forward_signature(module) == inspect.signature(Add().forward)


def test_an_exported_program():
    model = module_of(lambda self, x, *rest, unused=None, **options: x + rest[0] + options["z"])
    program = ek.export(model, (torch.ones(1), 2), {"z": 3})
    assert_sound(program)
    for subject in (program, reloaded(program)):
        assert str(ek.forward_signature(subject)) == "(x, rest_0, *, z)"
    assert ek.bind_inputs(program.module(), (1, 2), {"z": 3}) == {"x": 1, "rest_0": 2, "z": 3}


@pytest.mark.parametrize("subject", [len, Add, torch.nn.ModuleList()])
def test_what_has_no_forward(subject):
    with pytest.raises(ek.UnsupportedError, match=r"must be an nn\.Module|has no forward"):
        ek.forward_signature(subject)


@pytest.mark.parametrize("call", [(torch.ones(2), None), ({"x": 1}, None), ((), [1]), ((), {0: 1})])
def test_arguments_in_the_wrong_container(call):
    with pytest.raises(ek.InputError, match="args must be a"):
        ek.bind_inputs(Add(), *call)


def test_a_contract_words_the_same_problems_alike():
    contract = ek.InputContract.from_program(ek.export(Scale(), (torch.ones(1),), {"shift": 1}))
    with pytest.raises(ek.InputError) as raised:
        ek.bind_inputs(Scale(), (torch.ones(1),), {"x": 1, "shfit": 1})
    for violations in raised.value.violations, contract.violations(torch.ones(1), x=1, shfit=1):
        assert {each.path: (each.expected, each.actual) for each in violations} == {
            "x": ("once", "twice"),
            "shfit": (None, "shfit"),
            "shift": ("shift", None),
        }
