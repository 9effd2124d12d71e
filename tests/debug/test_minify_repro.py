"""The ready predicates, and the scripts that `write_repro` writes."""

import functools
import math
import operator
import runpy
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import exportkit as ek
from exportkit._debug.minify.graph_source import GraphSource
from tests.debug.minify_support import aten, chain, export, has, ops_in
from tests.support.programs import assert_sound, module_of

X = torch.tensor([0.5, -1.0, 2.0])
WRONG = {aten.erf.default: lambda x: aten.tanh.default(x), aten.neg.default: torch.neg}
minify = functools.partial(ek.minify, progress=False)


def wrong_backend(candidate, args):
    module = candidate.module() if hasattr(candidate, "module") else candidate
    return Swapping(module).run


class Swapping(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        return WRONG.get(target, target)(*args, **kwargs)


def picky_backend(candidate, args):
    """It has two faults, and the later one hides the other."""
    for node in reversed(candidate.graph.nodes):
        for op in ("erf", "sin"):
            if node.op == "call_function" and op in str(node.target):
                count = len(candidate.graph.nodes)
                cause = KeyError(f"{op} of {node.meta['val'].dtype}, in {count} nodes")
                raise RuntimeError(f"cannot compile\n{candidate.graph}") from cause
    return candidate


def traced():
    return make_fx(lambda x: x.sin().cos().erf().tanh(), tracing_mode="symbolic")(X)


def run_here(result, folder):
    runpy.run_path(str(result.write_repro(folder)), run_name="__main__")


def test_the_search_does_not_slide_to_another_error():
    fails = ek.raises_same_error(picky_backend)
    assert ops_in(minify(traced(), fails, (X,)).reduced) == ["erf"]
    other = make_fx(lambda x: x.sin().cos())(X)
    assert ops_in(minify(other, fails, (X,)).reduced) == ["sin"]
    any_key = ek.raises_same_error(picky_backend, match="KeyError")
    assert ops_in(minify(traced(), any_key, (X,)).reduced) == ["sin"]


def test_errors_without_a_message_are_told_apart_by_their_place():
    def backend(candidate, args):
        if "erf" in ops_in(candidate):
            raise AssertionError
        raise AssertionError

    assert ops_in(minify(traced(), ek.raises_same_error(backend), (X,)).reduced) == ["erf"]


def test_state_and_randomness_are_no_difference_but_a_missed_write_is():
    def forward(self, x):
        return torch.dropout(x.mul_(2) + self.count.add_(1), 0.5, True).sin()

    program = export(forward, X.clone(), count=torch.nn.Buffer(torch.zeros(())))
    with pytest.raises(ek.InputError, match="agrees with eager"):
        minify(program, ek.differs_from_eager(lambda program, args: program.module()))

    def forgets_writes(program, args):
        return lambda *args: list(program.module()(*(arg.clone() for arg in args)))

    result = minify(program, ek.differs_from_eager(forgets_writes))
    assert ops_in(result.reduced) == ["mul_"]
    assert_sound(result.reduced)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ek.differs_from_eager(wrong_backend, atol=1), "agrees with eager"),
        (lambda: ek.differs_from_eager(picky_backend), "use raises_same_error"),
        (lambda: ek.raises_same_error(wrong_backend), "raised nothing"),
        (lambda: ek.raises_same_error(picky_backend, match="Oops"), "does not match: RuntimeError"),
        (lambda: ek.raises_same_error(picky_backend, match="f(x"), "not a regular expression"),
        (lambda: ek.raises_same_error("indcutor"), "list_backends"),
    ],
)
def test_a_ready_predicate_says_why_it_has_nothing_to_find(make, message):
    with pytest.raises(ek.InputError, match=message):
        minify(traced(), make(), (X,))


def test_a_named_backend_compiles_every_candidate(tmp_path):
    # torch's own test back end, which raises on a graph with `torch.relu`.
    fails = ek.raises_same_error("relu_compile_error_TESTING_ONLY")
    result = minify(chain(12, {7: torch.relu}), fails, (X,))
    assert ops_in(result.reduced) == ["relu"]
    with pytest.raises(Exception, match="ReluCompileError"):
        run_here(result, tmp_path)


def test_scripts_fail_in_a_fresh_process_that_has_only_torch(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Embedding(4, 2))
    lookup = symbolic_trace(module_of(lambda self, x: self.net[1](x.long() + 5).sin(), net=model))
    program = export(lambda self, x: (x * self.w).erf().cos(), X, w=torch.nn.Parameter(X + 1))
    results = [
        minify(lookup, ek.raises_same_error(lambda gm, _: gm), (X,)),
        minify(program, ek.differs_from_eager(wrong_backend)),
    ]
    scripts = [
        result.write_repro(tmp_path / f'it\'s "{index}" é') for index, result in enumerate(results)
    ]
    driver = (
        "import runpy, sys\n"
        "sys.modules['exportkit'] = sys.modules['tests'] = None\n"
        "for script in sys.argv[1:]:\n"
        "    try: runpy.run_path(script, run_name='__main__')\n"
        "    except Exception as error: print(str(error).splitlines()[0])\n"
    )
    command = [sys.executable, "-c", driver, *scripts]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["index out of range in self", "Tensor-likes are not close!"]


def test_the_script_gives_the_backend_fake_values(tmp_path):
    result = minify(traced(), ek.raises_same_error(picky_backend), (X,))
    with pytest.raises(RuntimeError, match="cannot compile") as caught:
        run_here(result, tmp_path)
    assert "erf of torch.float32" in str(caught.value.__cause__)


def test_the_script_passes_once_the_backend_is_mended(tmp_path, capsys):
    script = minify(traced(), ek.differs_from_eager(wrong_backend), (X,)).write_repro(tmp_path)
    script.write_text(script.read_text().replace("aten.tanh", "aten.erf"))
    runpy.run_path(str(script), run_name="__main__")
    assert "The failure is gone" in capsys.readouterr().out


def test_the_script_repeats_a_predicate_with_its_closure_and_grad_mode(tmp_path, capsys):
    limit = math.inf

    def overflows(gm, args):
        return not torch.is_grad_enabled() and any((out == limit).any() for out in gm(*args))

    with torch.no_grad():
        result = minify(
            symbolic_trace(lambda x: (x * 99).exp().sin()[:2] + x.exp()[:2] / 0), overflows, (X,)
        )
    with pytest.raises(SystemExit, match="reproduced"), torch.enable_grad():
        run_here(result, tmp_path)
    assert "inf" in capsys.readouterr().out


def test_the_script_says_so_if_it_cannot_hold_the_check(tmp_path, capsys):
    result = minify(traced(), functools.partial(has("erf")), (X,))
    run_here(result, tmp_path)
    assert "could not be copied" in capsys.readouterr().out


def test_a_failed_write_leaves_the_earlier_repro(tmp_path):
    minify(traced(), has("erf"), (X,)).write_repro(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def local(x):
        return x

    with pytest.raises(ek.UnsupportedError, match="cannot import"):
        minify(chain(2, {0: local}), has("local"), (X,)).write_repro(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert sorted(before) == ["inputs.pt", "repro.py"]


def rebuilt(module):
    source = GraphSource(module)
    namespace = {}
    exec("\n".join([*(f"import {name}" for name in source.imports), source.text]), namespace)
    return namespace["build_graph"](source.state)


constants = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text()
    | st.slices(5)
    | st.sampled_from(
        [..., torch.bfloat16, torch.channels_last, torch.strided, torch.device("cpu")]
    ),
    lambda items: st.lists(items) | st.tuples(items) | st.dictionaries(st.text(), items),
    max_leaves=5,
)
targets = st.sampled_from([aten.add, aten.add.Tensor, torch.add, operator.add, math.ceil, getattr])


@given(constants, targets, st.sampled_from(["x", "graph", "state", "math"]))
def test_a_graph_is_rebuilt_node_for_node(constant, target, name):
    graph = Graph()
    call = graph.call_function(target, (graph.placeholder(name), constant), {"key": constant})
    graph.output((call,))
    _, copy, _ = rebuilt(GraphModule({}, graph)).graph.nodes
    assert copy.target is target
    assert repr((copy.args, copy.kwargs)) == repr((call.args, call.kwargs))


def test_control_flow_is_rebuilt():
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, lambda x: x * 2, (x,))

    copy = rebuilt(export(forward, X).graph_module)
    assert torch.equal(copy(X)[0], X.sin()) and torch.equal(copy(-X)[0], -X * 2)
