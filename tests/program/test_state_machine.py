"""Random edits of a program, beside a plain dictionary and a formula that say what it should be."""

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

NAMES = st.sampled_from(["a", "b", "a.b", "a.0.w", "a_b", "inner", "inner.gain", "calls", "x"])
KINDS = st.sampled_from(
    [("parameter", True), ("buffer", True), ("buffer", False), ("constant", True)]
)
NUMBERS = st.integers(-9, 9)
PICKS = st.integers(0, 7)


@dataclass
class Held:
    kind: str
    persistent: bool
    number: int


def forward(self, x):
    self.calls.add_(1)
    return x * self.inner.gain


@functools.cache
def start(functionalized):
    inner = module_of(None, gain=nn.Parameter(filled(2)))
    model = module_of(forward, inner=inner, calls=nn.Buffer(filled(0)))
    program = export(model, (torch.ones(3, 2),), dynamic_shapes=[{0: Dim("n", max=9)}])
    return program.run_decompositions() if functionalized else program


def filled(number):
    return torch.full((2,), float(number))


def picked(items, pick):
    return items[pick % len(items)]


def clash(first, second):
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


class Edits(RuleBasedStateMachine):
    """The program computes `x * inner.gain` plus each of `terms`, and counts its calls."""

    @initialize(functionalized=st.booleans())
    def begin(self, functionalized):
        self.original = start(functionalized)
        self.program = ek.copy_program(self.original)
        ek.set_state_(self.program, "calls", filled(0))
        self.held = {"inner.gain": Held("parameter", True, 2), "calls": Held("buffer", True, 0)}
        self.terms = []
        self.checked = None

    def refused(self, edit, *args, **kwargs):
        before = snapshot(self.program)
        with pytest.raises(ek.GraphError):
            edit(self.program, *args, **kwargs)
        assert snapshot(self.program) == before

    def return_(self, result):
        self.program.graph.output_node().args = ((*outputs(self.program.graph)[:-1], result),)

    @rule(name=NAMES, kind=KINDS, number=NUMBERS, use=st.booleans())
    def add(self, name, kind, number, use):
        options = {"kind": kind[0], "persistent": kind[1]}
        if any(clash(name, other) for other in self.held):
            self.refused(ek.add_state_, name, filled(number), **options)
            return
        node = ek.add_state_(self.program, name, filled(number), **options)
        self.held[name] = Held(kind[0], kind[1] and kind[0] != "constant", number)
        if use:
            graph = self.program.graph
            with graph.inserting_before(graph.output_node()):
                total = graph.call_function(torch.ops.aten.add.Tensor, (outputs(graph)[-1], node))
            self.return_(total)
            ek.sync_signature_(self.program)
            self.terms.append(name)

    @precondition(lambda self: self.terms)
    @rule()
    def drop_the_last_term(self):
        total = outputs(self.program.graph)[-1]
        self.return_(total.args[0])
        self.program.graph.erase_node(total)
        ek.sync_signature_(self.program)
        self.terms.pop()

    @rule(pick=PICKS, number=NUMBERS)
    def replace(self, pick, number):
        name = picked(list(self.held), pick)
        self.refused(ek.set_state_, name, torch.ones(3))
        self.refused(ek.set_state_, name, filled(number).long())
        ek.set_state_(self.program, name, filled(number))
        self.held[name].number = number

    @rule(pick=PICKS)
    def remove(self, pick):
        name = picked([*reversed(self.held), "missing"], pick)
        if name in ("inner.gain", "calls", "missing", *self.terms):
            self.refused(ek.remove_state_, name)
        else:
            ek.remove_state_(self.program, name)
            del self.held[name]

    @rule(pick=PICKS, name=st.sampled_from(["x", "add", "c_a", "b_calls"]))
    def rename(self, pick, name):
        node = picked(placeholders(self.program.graph), pick)
        ek.name_placeholders_(self.program, {node.name: name})
        assert node.name == name

    @precondition(lambda self: len(self.held) > 2)
    @rule(how=st.sampled_from([ek.copy_program, reloaded]))
    def continue_with_a_copy(self, how):
        self.program = how(self.program)

    @invariant()
    def lookups_match(self):
        found = [ek.find_state(self.program, node) for node in placeholders(self.program.graph)]
        assert found.pop() is None
        assert {s.name: Held(s.kind, s.persistent, s.value[0].item()) for s in found} == self.held
        assert [state.name for state in found if state.mutated] == ["calls"]
        kinds = [state.kind for state in found]
        assert kinds == sorted(kinds, key=["parameter", "buffer", "constant"].index)

    @invariant()
    def is_sound_and_right(self):
        if snapshot(self.program) == self.checked:
            return
        assert_sound(self.program, like=self.original)
        x = torch.randn(4, 2)
        offset = sum(self.held[name].number for name in self.terms)
        assert_same(self.program.module()(x), x * self.held["inner.gain"].number + offset)
        self.held["calls"].number += 1
        self.checked = snapshot(self.program)


TestEdits = Edits.TestCase
TestEdits.settings = examples(3, stateful_step_count=6)


def test_a_run_through_every_rule():
    """A short random run may miss a rule."""
    machine = Edits()
    machine.begin(functionalized=True)
    for step, *arguments in [
        (machine.add, "a.b", ("buffer", False), 3, True),
        (machine.add, "a", ("constant", True), 1, True),
        (machine.continue_with_a_copy, reloaded),
        (machine.replace, 2, 5),
        (machine.rename, 2, "x"),
        (machine.remove, 0),
        (machine.drop_the_last_term,),
        (machine.remove, 0),
    ]:
        step(*arguments)
        machine.lookups_match()
        machine.is_sound_and_right()
    assert set(ek.named_state(machine.program)) == {"inner.gain", "calls"}
