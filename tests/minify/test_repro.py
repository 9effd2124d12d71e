"""The ready predicates, and the scripts that `write_repro` writes."""

import functools
import itertools
import math
import operator
import re
import runpy
import subprocess
import sys
import xml.dom.minidom

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import exportkit as ek
from exportkit._minify.repro.check import COMPARING, REPRODUCED, problem_with
from exportkit._minify.repro.function_source import source_of
from exportkit._minify.repro.graph_source import GraphSource
from tests.minify.support import aten, chain, export, has, ops_in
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
    runpy.run_path(str(result.write_repro(folder, check=False)), run_name="__main__")


def assert_differs_until_edited(result, tmp_path, capsys, old, new):
    with pytest.raises(AssertionError, match="not close"):
        run_here(result, tmp_path)
    script = tmp_path / "repro.py"
    script.write_text(script.read_text().replace(old, new))
    runpy.run_path(str(script), run_name="__main__")
    assert "The failure is gone" in capsys.readouterr().out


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


def test_the_script_passes_once_a_backend_that_returns_numpy_arrays_is_mended(tmp_path, capsys):
    def backend(candidate, args):
        return lambda *args: [out.numpy() for out in wrong_backend(candidate, args)(*args)]

    result = minify(traced(), ek.differs_from_eager(backend), (X,))
    assert ops_in(result.reduced) == ["erf"]
    assert_differs_until_edited(result, tmp_path, capsys, "aten.tanh", "aten.erf")


def test_a_named_backend_compiles_every_candidate(tmp_path):
    # torch's own test back end, which raises on a graph with `torch.relu`.
    fails = ek.raises_same_error("relu_compile_error_TESTING_ONLY")
    result = minify(chain(12, {7: torch.relu}), fails, (X,))
    assert ops_in(result.reduced) == ["relu"]
    with pytest.raises(Exception, match="ReluCompileError"):
        run_here(result, tmp_path)


@pytest.mark.long
def test_scripts_fail_in_a_fresh_process_that_has_only_torch(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Embedding(4, 2))
    lookup = symbolic_trace(module_of(lambda self, x: self.net[1](x.long() + 5).sin(), net=model))
    program = export(lambda self, x: (x * self.w).erf().cos(), X, w=torch.nn.Parameter(X + 1))
    results = [
        minify(lookup, ek.raises_same_error(lambda gm, _: gm), (X,)),
        minify(program, ek.differs_from_eager(wrong_backend)),
    ]
    scripts = [
        result.write_repro(tmp_path / f'it\'s "{index}" é', check=False)
        for index, result in enumerate(results)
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
    with pytest.warns(RuntimeWarning, match="could not be copied into it; define it with `def`"):
        result.write_repro(tmp_path)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (lambda: chain(2, {}), lambda gm, args: 1 / 0),
        pytest.param(traced, picky_backend, marks=pytest.mark.slow),
    ],
)
def test_a_script_that_fails_as_the_search_did_gives_no_warning(make, backend, tmp_path):
    result = minify(make(), ek.raises_same_error(backend), (X,))
    assert result.write_repro(tmp_path).read_text().startswith('"""A failing graph')


def test_a_script_that_fails_in_another_way_says_so(tmp_path):
    def backend(candidate, args):
        raise KeyError("here" if "pytest" in sys.modules else "elsewhere")

    result = minify(chain(2, {}), ek.raises_same_error(backend), (X,))
    with pytest.warns(RuntimeWarning, match="ends in another way, with KeyError: 'elsewhere'"):
        script = result.write_repro(tmp_path)
    assert "# When it was written, this script did not show the failure" in script.read_text()
    compile(script.read_text(), "repro.py", "exec")


def raising(error, **options):
    def backend(candidate, args):
        raise error

    fails = ek.raises_same_error(backend, **options)
    assert fails(None, ())
    return fails


@pytest.mark.parametrize(
    ("source", "fails", "problem"),
    [
        ("raise KeyError('in 12 nodes')", raising(KeyError("in 3 nodes")), None),
        ("raise OSError('wrapped') from AssertionError()", raising(AssertionError()), None),
        (
            "import re; raise re.error('a')",
            raising(re.error("a"), match=f"^{re.error.__name__}: a"),
            None,
        ),
        ("raise OSError('b')  # KeyError", raising(KeyError(), match="KeyError"), "OSError: b"),
        ("try: {}[0]\nexcept KeyError: 1 / 0", raising(KeyError(0)), "ZeroDivisionError"),
        (f"raise SystemExit({COMPARING!r})", ek.differs_from_eager(wrong_backend), None),
        ("import absent", ek.differs_from_eager(wrong_backend), "No module named 'absent'"),
        (f"raise SystemExit({REPRODUCED!r})", has("sin"), None),
        ("raise SystemExit(3)", has("sin"), "the exit status 3"),
        ("pass", has("sin"), "it passes in a new process"),
    ],
)
def test_the_ways_in_which_a_script_ends(source, fails, problem, tmp_path):
    (script := tmp_path / "repro.py").write_text(source)
    found = problem_with(script, fails, 60)
    assert found is None if problem is None else problem in found


def test_a_script_that_hangs_is_stopped(tmp_path):
    (script := tmp_path / "repro.py").write_text("import time; time.sleep(600)")
    assert "did not end within" in problem_with(script, has("sin"), 0.1)


def test_the_script_keeps_the_values_that_defaults_had(tmp_path):
    predicates = []
    for op in (aten.erf.default, aten.exp.default):

        def fails(gm, args, op=op, *, ops=(op,), unwritable=torch.ones(1)):  # noqa: B008
            return any(node.target is op and op in ops for node in gm.graph.nodes)

        predicates.append(fails)
    with pytest.raises(SystemExit, match="reproduced"):
        run_here(minify(traced(), predicates[0], (X,)), tmp_path)


def test_the_script_keeps_the_strings_of_an_inner_function():
    def fails(gm, args):
        return """first
        second"""

    namespace = {}
    exec(source_of(fails, "fails", ()), namespace)
    assert namespace["fails"](None, ()) == fails(None, ())


def test_the_script_imports_the_submodules_that_its_predicate_uses(tmp_path):
    def fails(gm, args):
        return xml.dom.minidom.parseString("<a/>") is not None

    source = source_of(fails, "fails", ())
    subprocess.run([sys.executable, "-c", f"{source}\nassert fails(0, 0)"], check=True)


def test_the_script_asks_the_predicate_about_a_graph_that_raises(tmp_path, capsys):
    def crashes(gm, args):
        try:
            gm(*args)
        except IndexError:
            return True
        return False

    module = make_fx(lambda x, at: x.sin()[at].cos())(X, torch.tensor([0]))
    with pytest.raises(SystemExit, match="reproduced"):
        run_here(minify(module, crashes, (X, torch.tensor([7]))), tmp_path)
    assert "IndexError" in capsys.readouterr().err


FAULTS = {
    "rounding": lambda y: y.bfloat16().float(),
    "large": lambda y: y * 1.03,
    "nan": lambda y: y * torch.nan,
    "dtype": lambda y: y.double(),
}


def faulty_backend(faults):
    class Faulty(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = target(*args, **kwargs)
            return FAULTS[faults[target]](result) if target in faults else result

    return lambda gm, args: Faulty(gm).run


@pytest.mark.parametrize(("early", "late"), list(itertools.combinations(FAULTS, 2)))
def test_the_search_keeps_to_the_difference_that_it_began_with(early, late):
    backend = faulty_backend({aten.sin.default: early, aten.erf.default: late})
    module = chain(8, {1: aten.sin.default, 7: aten.erf.default})
    assert ops_in(minify(module, ek.differs_from_eager(backend), (X,)).reduced) == ["erf"]


def test_the_search_does_not_slide_to_unwritten_memory():
    class Dirty(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = target(*args, **kwargs)
            if target is aten.empty_like.default:
                return result.fill_(1e9)
            return result * 2 if target is aten.erf.default else result

    module = make_fx(lambda x: torch.empty_like(y := x.sin().cos()).copy_(y).erf())(X)
    result = minify(module, ek.differs_from_eager(lambda gm, args: Dirty(gm).run), (X,))
    assert ops_in(result.reduced) == ["erf"]


def test_outside_a_search_the_predicate_has_no_memory():
    backend = faulty_backend({aten.sin.default: "rounding", aten.erf.default: "nan"})
    fails = ek.differs_from_eager(backend)
    assert all(fails(chain(1, {0: op}), (X,)) for op in (aten.erf.default, aten.sin.default))


def test_the_script_passes_when_only_rounding_is_left(tmp_path, capsys):
    def backend(gm, args):
        return lambda x: (gm(x)[0].bfloat16().float() * 1.5,)

    result = minify(chain(2, {}), ek.differs_from_eager(backend), (X,))
    assert_differs_until_edited(result, tmp_path, capsys, "* 1.5", "")


def test_a_failed_write_leaves_the_earlier_repro(tmp_path):
    minify(traced(), has("erf"), (X,)).write_repro(tmp_path, check=False)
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
