"""Random edits of a program, beside plain tensors and eager code that say what it should be."""

import functools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.export import Dim, export

import exportkit as ek
from exportkit._graph.walk import outputs, placeholders
from tests.program.snapshots import snapshot
from tests.support.programs import assert_same, assert_sound, module_of, reloaded
from tests.support.properties import examples
from tests.support.sources import IN_DEPTH

aten = torch.ops.aten
NAMES = st.sampled_from(
    ["a", "b", "c", "d.e", "a.b", "a.0.w", "a_b", "A", "inner", "inner.bias", "calls", "x"]
)
KINDS = st.sampled_from(
    [("buffer", True), ("parameter", True), ("buffer", False), ("constant", True)]
)
NUMBERS = st.integers(-9, 9)
PICKS = st.integers(0, 7)
TIES = {"same": lambda value: value, "view": lambda value: value.detach().t()}


@dataclass
class Held:
    kind: str
    persistent: bool
    value: torch.Tensor  # Apart from the program's, but tied to the others in the same way.


def forward(self, x):
    self.calls.add_(1)
    return x * self.inner.gain


@functools.cache
def start(functionalized):
    inner = module_of(None, gain=nn.Parameter(filled(2), requires_grad=False))
    model = module_of(forward, inner=inner, calls=nn.Buffer(filled(0)))
    program = export(model, (torch.ones(3, 2, 2),), dynamic_shapes=[{0: Dim("n", max=9)}])
    return program.run_decompositions() if functionalized else program


def filled(number):
    return torch.arange(4.0).view(2, 2) + number


def picked(items, pick):
    return list(items)[-1 - pick % len(items)]


def clash(first, second):
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


class Edits(RuleBasedStateMachine):
    """The program counts its calls, computes `x * inner.gain`, and then does each of `uses`.

    A use either adds a value to the result, or negates that value in place.
    """

    @initialize(functionalized=st.sampled_from([False, False, True]), in_depth=IN_DEPTH)
    def begin(self, functionalized, in_depth):
        self.in_depth = in_depth
        self.functionalized, self.original = functionalized, start(functionalized)
        self.untouched = snapshot(self.original)
        self.program = ek.copy_program(self.original)
        self.held = {
            "inner.gain": Held("parameter", True, filled(2)),
            "calls": Held("buffer", True, filled(0)),
        }
        for name, held in self.held.items():
            ek.set_state_(self.program, name, held.value.clone())
        self.uses = []

    def teardown(self):
        if not hasattr(self, "program"):
            return
        # torch cannot decompose a write to tied state.
        if self.in_depth and all(len(self.sharing(name)) == 1 for name in self.written()):
            assert_sound(self.program, like=self.original)
        assert snapshot(self.original) == self.untouched
        assert_same(self.original.state_dict["calls"], filled(0))

    def sharing(self, name):
        address = self.held[name].value.data_ptr()
        return {other for other, held in self.held.items() if held.value.data_ptr() == address}

    def written(self):
        names = ["calls", *(name for use, name in self.uses if use == "negate")]
        return {other for name in names for other in self.sharing(name)}

    def value(self, name):
        return {**self.program.state_dict, **self.program.constants}[name]

    def node(self, name):
        specs = self.program.graph_signature.input_specs
        return placeholders(self.program.graph)[[spec.target for spec in specs].index(name)]

    def refused(self, edit, *args, **kwargs):
        before = snapshot(self.program)
        with pytest.raises(ek.GraphError):
            edit(self.program, *args, **kwargs)
        assert snapshot(self.program) == before

    def return_(self, result):
        self.program.graph.output_node().args = ((*outputs(self.program.graph)[:-1], result),)

    def use_(self, name, write):
        graph = self.program.graph
        with graph.inserting_before(graph.output_node()):
            if write and self.held[name].kind == "buffer" and not self.functionalized:
                graph.call_function(aten.neg_.default, (self.node(name),))
                self.uses.append(("negate", name))
            else:
                operands = (outputs(graph)[-1], self.node(name))
                self.return_(graph.call_function(aten.add.Tensor, operands))
                self.uses.append(("add", name))
        ek.sync_signature_(self.program)

    @rule(name=NAMES, kind=KINDS, content=NUMBERS | st.tuples(st.sampled_from(list(TIES)), PICKS))
    def add(self, name, kind, content):
        if isinstance(content, int):
            value, twin = filled(content), filled(content)
        else:
            tie, other = TIES[content[0]], picked(self.held, content[1])
            value, twin = tie(self.value(other)), tie(self.held[other].value)
        options = {"kind": kind[0], "persistent": kind[1]}
        if any(clash(name, other) for other in self.held):
            self.refused(ek.add_state_, name, value, **options)
            return
        assert ek.add_state_(self.program, name, value, **options) is self.node(name)
        self.held[name] = Held(kind[0], kind[1] and kind[0] != "constant", twin)

    @rule(pick=PICKS, write=st.booleans())
    def use(self, pick, write):
        self.use_(picked(self.held, pick), write)

    @precondition(lambda self: self.uses)
    @rule()
    def drop_the_last_use(self):
        last = self.program.graph.output_node().prev
        if self.uses.pop()[0] == "add":
            self.return_(last.args[0])
        self.program.graph.erase_node(last)
        ek.sync_signature_(self.program)

    @rule(pick=PICKS, number=NUMBERS, transposed=st.booleans())
    def replace(self, pick, number, transposed):
        name = picked(self.held, pick)
        new = filled(number).t() if transposed else filled(number)
        self.refused(ek.set_state_, name, torch.ones(3))
        self.refused(ek.set_state_, name, new.long())
        twin, old = self.held[name].value, self.value(name)
        same = {n for n in self.sharing(name) if self.held[n].value.stride() == twin.stride()}
        if same != self.sharing(name) and name in self.written():
            self.refused(ek.set_state_, name, new)
            return
        ek.set_state_(self.program, name, new)
        assert torch.equal(old, twin)
        replacement = torch.empty_like(twin).copy_(new)
        for other in same:
            self.held[other].value = replacement

    @precondition(lambda self: len(self.held) > 2)
    @rule(pick=PICKS, other=PICKS, in_place=st.booleans())
    def tie_by_hand_and_write(self, pick, other, in_place):
        name, other = picked(self.held, pick), picked(self.held, other + 1)
        held, wanted = self.held[name], self.held[other].value
        if len(self.sharing(name)) > 1 or held.value.stride() != wanted.stride():
            return
        if in_place or held.kind == "parameter":
            self.value(name).data = self.value(other).detach()
        else:
            values = self.program.state_dict if held.persistent else self.program.constants
            values[name] = self.value(other).detach()
        held.value = wanted
        self.use_(name, write=True)

    @rule(pick=PICKS)
    def remove(self, pick):
        name = picked(["missing", *self.held], pick)
        if name in ("inner.gain", "calls", "missing", *(name for _, name in self.uses)):
            self.refused(ek.remove_state_, name)
        else:
            ek.remove_state_(self.program, name)
            del self.held[name]

    @rule(pick=PICKS, name=st.sampled_from(["x", "add", "mul", "c_a", "b_a", "b_calls"]))
    def rename(self, pick, name):
        node = picked(placeholders(self.program.graph), pick)
        ek.name_placeholders_(self.program, {node.name: name})
        assert node.name == name

    @precondition(lambda self: len(self.held) > 2)
    @rule(how=st.sampled_from([ek.copy_program, reloaded]))
    def continue_with_a_copy(self, how):
        # torch saves `state_dict` and `constants` apart, which unties the two.
        places = ({self.held[n].persistent for n in self.sharing(name)} for name in self.held)
        if how is ek.copy_program or all(len(each) == 1 for each in places):
            self.program = how(self.program)

    @invariant()
    def lookups_match(self):
        found = [ek.find_state(self.program, node) for node in placeholders(self.program.graph)]
        assert found.pop() is None
        assert {s.name: (s.kind, s.persistent, s.value.tolist()) for s in found} == {
            name: (held.kind, held.persistent, held.value.tolist())
            for name, held in self.held.items()
        }
        assert {state.name for state in found if state.mutated} == self.written()
        assert list(map(str, found)) == list(map(str, ek.named_state(self.program).values()))
        kinds = [state.kind for state in found]
        assert kinds == sorted(kinds, key=["parameter", "buffer", "constant"].index)

    @invariant()
    def a_call_matches(self):
        values = {name: held.value for name, held in self.held.items()}
        x = torch.randn(4, 2, 2)
        values["calls"].add_(not self.functionalized)
        expected = x * values["inner.gain"]
        for use, name in self.uses:
            if use == "add":
                expected += values[name]
            else:
                values[name].neg_()
        values["calls"].add_(self.functionalized)  # A functional graph updates its state last.
        self.program.validate()
        assert_same(self.program.module()(x), expected)


TestEdits = Edits.TestCase
TestEdits.settings = examples(12, stateful_step_count=12)


@pytest.mark.parametrize("functionalized", [False, True])
def test_a_run_through_every_rule(functionalized):
    """A short random run may miss a rule."""
    machine = Edits()
    machine.begin(functionalized, in_depth=True)
    for step, *arguments in [
        (machine.add, "a.b", ("buffer", False), 3),
        (machine.add, "a", ("constant", True), 1),
        (machine.use, 0, False),
        (machine.continue_with_a_copy, reloaded),
        (machine.replace, 0, 5, True),
        (machine.rename, 1, "x"),
        (machine.remove, 0),
        (machine.drop_the_last_use,),
        (machine.tie_by_hand_and_write, 0, 1, False),
        (machine.add, "b", ("parameter", True), ("view", 1)),
        (machine.replace, 0, 7, False),
        (machine.remove, 0),
        (machine.drop_the_last_use,),
        (machine.remove, 0),
    ]:
        step(*arguments)
        machine.lookups_match()
        machine.a_call_matches()
    assert set(ek.named_state(machine.program)) == {"inner.gain", "calls"}
    machine.teardown()
