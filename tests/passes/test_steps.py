"""Each step says truly whether it changed anything, and the runner relies on that."""

from collections import defaultdict
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from hypothesis import given
from torch import nn

import exportkit as ek
from exportkit._graph.types.recorded import exact_type
from exportkit._graph.walk import graph_modules
from exportkit._passes.assertions import drop_proven_assertions_
from exportkit._passes.framework.runner import ProgramStep, StepRunner, run_pass
from exportkit._passes.no_ops import drop_no_ops_
from exportkit._passes.prune import drop_dead_code_, prune_
from tests.passes.freezing import PASSES, held, passed, with_statistics
from tests.support.generated import TOUR, layered_recipes, recipes
from tests.support.programs import module_of
from tests.support.properties import examples

X = torch.linspace(-1, 2, 6).view(2, 3)


def graph_snapshot(graph):
    return [(node.format_node(), exact_type(node.meta.get("val"))) for node in graph.nodes]


def snapshot(program):
    return (
        [graph_snapshot(module.graph) for module in graph_modules(program.graph_module)],
        [(spec.kind, spec.target) for spec in program.graph_signature.input_specs],
        {name: id(value) for name, value in held(program).items()},
    )


@contextmanager
def checking_answers():
    """Compare every answer, for a graph or a program, with snapshots. Yields them by step."""
    answers, run = defaultdict(set), StepRunner.run_

    def check(function, argument, take_snapshot):
        before = take_snapshot()
        answer = function(argument)
        assert answer is (take_snapshot() != before), function
        return answer

    @cache
    def checked(step):
        is_whole = isinstance(step, ProgramStep)
        function = step.edit_ if is_whole else step

        def checked_step(subject):
            answer = check(
                function,
                subject,
                lambda: snapshot(subject) if is_whole else graph_snapshot(subject.graph),
            )
            answers[getattr(function, "func", function).__name__].add(answer)
            return answer

        return ProgramStep(checked_step) if is_whole else checked_step

    def checked_run(self, step):
        return check(lambda s: run(self, s), checked(step), lambda: snapshot(self.program))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepRunner, "run_", checked_run)
        yield answers


def apply_every_step(program):
    run_pass(program, *[drop_proven_assertions_, drop_no_ops_, drop_dead_code_] * 2)
    for apply in PASSES.values():
        apply(apply(program))
    shared = ek.deduplicate_subgraphs(program)
    ek.freeze(shared)
    ek.inline_subgraphs(shared)


def test_every_step_says_both_yes_and_no_truly():
    def forward(self, x):
        self.unused(x)
        y = self.layers(x.sin() + x.sin()).float()
        return y.view(-1).view(3, -1) * self.gain.exp() + self.gain

    def layer():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(1))

    layers = nn.Sequential(*(layer() for _ in range(4)))
    gain = nn.Parameter(torch.ones(()))
    model = module_of(forward, layers=layers, unused=nn.Linear(3, 3), gain=gain)
    program = torch.export.export(with_statistics(model), (torch.randn(1, 2, 3, 3),))
    with checking_answers() as answers:
        apply_every_step(program)
    assert len(answers) >= 14
    assert [name for name, given in answers.items() if given != {False, True}] == []


@pytest.mark.long
@pytest.mark.parametrize("recipe", TOUR, ids=lambda recipe: recipe.dims)
def test_the_steps_of_freeze_answer_truly_for_every_kind_of_op(recipe):
    with checking_answers() as answers:
        ek.freeze(recipe.export(), channels_last=True)
    assert answers


@examples(3)
@given(recipes() | layered_recipes())
def test_steps_answer_truly_on_generated_programs(recipe):
    with checking_answers() as answers:
        apply_every_step(recipe.export())
    assert answers


def test_shortening_a_chain_of_views_and_dropping_a_weight_are_changes():
    views = module_of(lambda self, x: x.view(-1).view(3, 2))
    assert StepRunner(torch.export.export(views, (X,))).run_(drop_no_ops_)
    unused = module_of(lambda self, x: x.sin(), weight=nn.Parameter(torch.ones(1)))
    runner = StepRunner(torch.export.export(unused, (X,)))
    assert [runner.run_(prune_), runner.run_(prune_)] == [True, False]


def test_work_is_repeated_only_after_a_change():
    scopes = []

    def look(scope):
        scopes.append(scope)
        return False

    program = torch.export.export(nn.Sequential(nn.Dropout(), nn.ReLU()).eval(), (X,))
    run_pass(program, look, lambda scope: look(scope), look, prune_, look)
    first, second, after_pruning = scopes
    assert first is second is not after_pruning


def _loses_one_operand_and_gains_two(self, x):
    with torch.no_grad():
        self.unused.sin()
        scale = self.gain.exp() * self.gain.cos()
    return self.linear(x) * scale


def _swaps_its_operand(self, x):
    with torch.no_grad():
        scale = self.gain.exp().sin()
    return self.linear(x) * scale, scale


@pytest.mark.parametrize("forward", [_loses_one_operand_and_gains_two, _swaps_its_operand])
def test_a_step_runs_a_body_as_the_steps_before_it_left_it(forward):
    weights = {name: nn.Parameter(torch.randn(3)) for name in ("unused", "gain")}
    passed(ek.freeze, module_of(forward, linear=nn.Linear(3, 3), **weights), X)


@pytest.mark.parametrize(
    "apply",
    [
        ek.freeze,
        ek.prune,
        ek.fold_constants,
        ek.fold_batch_norm,
        ek.eliminate_common_subexpressions,
    ],
)
def test_the_documented_errors(apply):
    with pytest.raises(TypeError, match="program must be an ExportedProgram"):
        apply(nn.ReLU())
    program = torch.export.export(nn.Linear(3, 3), (X,))
    edited = ek.copy_program(program)
    with edited.graph.inserting_before():
        edited.graph.placeholder("extra")
    with pytest.raises(ek.GraphError, match="sync_signature_"):
        apply(edited)
    ek.freeze(program, release_weights=True)
    with pytest.raises(ek.GraphError, match="let go of its weights"):
        apply(program)
