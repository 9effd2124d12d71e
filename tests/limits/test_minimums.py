"""The least sizes at which ops run, against eager PyTorch."""

import itertools
import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import fft
from torch.nn import functional as f

import exportkit as ek
from tests.limits.support import FORMS, contract_of, crashes
from tests.support.programs import module_of
from tests.support.properties import examples

NEED_AN_ELEMENT = {
    "heads": lambda x: x.view(*x.shape[:2], -1, 2),
    "rows": lambda x: x.reshape(x.shape[0], -1),
    "product": lambda x: x.reshape(x.shape[0] * x.shape[1], -1),
    "no other dim": lambda x: x.reshape(-1, 4),
    "no -1": lambda x: x.view(*x.shape[:2], 2, 2),
    "unflatten": lambda x: x.flatten(0, 1).unflatten(0, (x.shape[0], -1)),
    "pooled": lambda x: x.amax(1),
    "two axes": lambda x: x.amin((0, -1)),
    "all": lambda x: x.max(),
    "of two": lambda x: torch.max(x, x + 1),
    "with indices": lambda x: x.min(0).indices,
    "argmax": lambda x: x.argmax(),
    "static axis": lambda x: x.argmax(-1),
    "mode": lambda x: x.transpose(1, 2).mode().values,
}


@pytest.mark.parametrize("function", NEED_AN_ELEMENT.values(), ids=NEED_AN_ELEMENT)
def test_an_empty_input_is_accepted_exactly_if_eager_runs_it(function):
    model = module_of(lambda self, xs: function(*xs))
    contract = contract_of(ek.export(model, ([torch.ones(3, 5, 4)],), dynamic_shapes="a b _"))
    for sizes in itertools.product((0, 1, 2), repeat=2):
        call = [torch.ones(*sizes, 4)]
        assert bool(contract.violations(call)) == crashes(function, call), sizes


def assert_exact(function, shape, form=FORMS["live"]):
    """Each letter of `shape` is a dim, which is tried at the sizes that torch does not trace."""
    example = torch.ones([int(x) if x.isdigit() else 9 + at for at, x in enumerate(shape)])
    model = module_of(lambda self, x: function(x))
    program = form(ek.export(model, (example,), dynamic_shapes=" ".join(shape)))
    contract, stock = contract_of(program), program.module()
    tried = [[int(x)] if x.isdigit() else (0, 1, 2, 9) for x in shape]
    for sizes in itertools.product(*tried):
        call = [torch.ones(sizes)]
        refused = bool(contract.violations(*call))
        assert refused == crashes_as_recorded(stock, call), sizes
        assert refused or not crashes(function, call), sizes


def crashes_as_recorded(stock, call):
    """The stock module checks torch's own guards, some of which refuse a call that would run."""
    try:
        return crashes(stock, call)
    except AssertionError:
        return True


NEED_A_SIZE = {
    "median": (lambda x: x.median(-1).values, "ab"),
    "median of all": (lambda x: x.median(), "ab"),
    "nanmedian": (lambda x: x.nanmedian(0).values, "ab"),
    "quantile": (lambda x: x.quantile(0.5, dim=0), "ab"),
    "nanquantile": (lambda x: x.nanquantile(0.5), "ab"),
    "best": (lambda x: x.topk(1, dim=0).values, "ab"),
    "best two": (lambda x: x.topk(2).values, "ab"),
    "kthvalue": (lambda x: x.kthvalue(2).values, "ab"),
    "of a scalar": (lambda x: x.sum().topk(1).values, "a"),
    "largest norm": (lambda x: f.normalize(x, math.inf), "ab"),
    "negative norm": (lambda x: torch.linalg.vector_norm(x, -1), "ab"),
    "any norm": (lambda x: torch.linalg.norm(x, math.inf, dim=1), "ab"),
    "usual norm": (lambda x: f.normalize(x), "ab"),
    "narrow": (lambda x: x.narrow(1, 1, 1), "ab"),
    "narrow from the end": (lambda x: x.narrow(0, -1, 1), "ab"),
    "unfold": (lambda x: x.unfold(1, 2, 1), "ab"),
    "same": (lambda x: f.conv2d(x, torch.ones(1, 2, 3, 5), padding="same"), "a2bc"),
    "valid": (lambda x: f.conv1d(x, torch.ones(1, 2, 2), padding="valid"), "a2b"),
    "no batch": (lambda x: f.conv1d(x, torch.ones(1, 2, 1), padding=1), "2a"),
    "conv3d": (lambda x: f.conv3d(x, torch.ones(1, 2, 1, 1, 1)), "a2b3c"),
    "transposed": (lambda x: f.conv_transpose1d(x, torch.ones(2, 1, 3)), "a2b"),
    "cropped": (lambda x: f.conv_transpose2d(x, torch.ones(2, 1, 4, 4), None, 2, 1), "a2bc"),
    "no channels": (lambda x: f.conv1d(x, torch.ones(1, 0, 1), padding=1), "a0b"),
    "avg_pool1d": (lambda x: f.avg_pool1d(x, 3, 1, 1), "abc"),
    "avg_pool3d": (lambda x: f.avg_pool3d(x, 1), "abc2d"),
    "max_pool3d": (lambda x: f.max_pool3d(x, 3, 1, 1, return_indices=True)[0], "ab3c"),
    "max_pool1d": (lambda x: f.max_pool1d(x, 2), "ab9"),
    "large window": (lambda x: f.avg_pool3d(x, (1, 1, 2), padding=(0, 0, 1)), "a233b"),
    "adaptive_max_pool1d": (lambda x: f.adaptive_max_pool1d(x, 1), "abc"),
    "adaptive_max_pool2d": (lambda x: f.adaptive_max_pool2d(x, 2), "abc"),
    "adaptive_max_pool3d": (lambda x: f.adaptive_max_pool3d(x, 2), "abc2d"),
    "adaptive_avg_pool1d": (lambda x: f.adaptive_avg_pool1d(x, 2), "abc"),
    "adaptive_avg_pool2d": (lambda x: f.adaptive_avg_pool2d(x, (1, 2)), "abcd"),
    "adaptive_avg_pool3d": (lambda x: f.adaptive_avg_pool3d(x, 2), "a2b2c"),
    "mean": (lambda x: f.adaptive_avg_pool2d(x, 1), "a2bc"),
    "mean of rows": (lambda x: f.adaptive_avg_pool2d(x, (None, 1)), "2ab"),
    "nearest": (lambda x: f.interpolate(x, scale_factor=2), "abc"),
    "exact": (lambda x: f.interpolate(x, 4, mode="nearest-exact"), "abc"),
    "linear": (lambda x: f.interpolate(x, 4, mode="linear"), "abc"),
    "bilinear": (lambda x: f.interpolate(x, 4, mode="bilinear"), "abcd"),
    "antialiased": (lambda x: f.interpolate(x, 4, mode="bicubic", antialias=True), "a2bc"),
    "constant": (lambda x: f.pad(x, (1, 1)), "abc"),
    "reflect": (lambda x: f.pad(x, (0, 0, 1, 0), "reflect"), "abcd"),
    "replicate": (lambda x: f.pad(x, (2, 2), "replicate"), "abc"),
    "circular": (lambda x: f.pad(x, (1, 2), "circular"), "abc"),
}
TRANSFORMS = {
    "fft": (lambda x: fft.fft(x, dim=0), "a2"),
    "rfftn": (fft.rfftn, "ab"),
    "irfft": (fft.irfft, "2a"),
    "hfft": (lambda x: fft.hfft(x, dim=0), "a2"),
    "irfft2": (fft.irfft2, "2ab"),
    "padded": (lambda x: fft.rfft(x, n=2 * x.shape[1]), "2a"),
    "one length kept": (lambda x: fft.fftn(x, s=(-1, 4)), "a9"),
    "no axis": (lambda x: fft.fftn(x, dim=()), "ab"),
}
GUARDED = {
    "some": lambda n: n > 0,
    "none": lambda n: n == 0,
    "not": lambda n: torch.sym_not(n != 0),
    "and": lambda n: (n >= 3) & (n < 12),
    "or": lambda n: (n <= 2) | (n > 10),
}


@pytest.mark.parametrize(("function", "shape"), NEED_A_SIZE.values(), ids=NEED_A_SIZE)
def test_a_small_input_is_accepted_exactly_if_it_runs(function, shape):
    assert_exact(function, shape)


@pytest.mark.parametrize(("function", "shape"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_fourier_transform_is_accepted_exactly_if_it_runs(function, shape):
    assert_exact(function, shape)


@pytest.mark.parametrize("function", [fft.fft, fft.rfft, fft.irfft])
def test_a_decomposed_fourier_transform_has_safe_conditions(function):
    model = module_of(lambda self, x: function(x))
    program = ek.export(model, (torch.ones(9),), dynamic_shapes="n").run_decompositions()
    gate = contract_of(program, values=True)
    for call in ([torch.ones(size)] for size in range(4)):
        assert bool(gate.violations(*call)) == crashes(function, call), call


@pytest.mark.parametrize(
    "function",
    [fft.rfft, lambda x: x.stft(4, window=torch.ones(4), center=False, return_complex=True)],
)
def test_a_batch_for_a_fourier_transform_is_only_a_safe_condition(function):
    model = module_of(lambda self, x: function(x))
    program = ek.export(model, (torch.ones(3, 9),), dynamic_shapes="batch _")
    assert not contract_of(program).violations(torch.ones(0, 9))
    assert contract_of(program, values=True).violations(torch.ones(0, 9))


def test_a_result_that_is_not_cropped_away_is_a_safe_condition():
    model = module_of(lambda self, x: f.conv_transpose1d(x, torch.ones(2, 1, 2), None, 2, 1))
    gate = contract_of(
        ek.export(model, (torch.ones(1, 2, 9),), dynamic_shapes="_ _ n"), values=True
    )
    for size in range(4):
        call = [torch.ones(1, 2, size)]
        assert bool(gate.violations(*call)) == crashes(model, call) == (size < 2)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("test", GUARDED.values(), ids=GUARDED)
def test_a_test_that_torch_takes_for_granted_still_picks_the_branch(test, is_first):
    branches = [lambda x: x.median(0).values.sum(), lambda x: x.sum()][:: 1 if is_first else -1]
    assert_exact(lambda x: torch.cond(test(x.shape[0]), *branches, (x,)), "a4")


@pytest.mark.parametrize("name", ["best two", "same", "transposed", "avg_pool1d", "bilinear"])
def test_a_decomposed_program_needs_the_same_sizes(name):
    assert_exact(*NEED_A_SIZE[name], FORMS["decomposed"])


@examples(12)
@given(
    op=st.sampled_from(["conv", "max", "average"]),
    width=st.integers(1, 4),
    stride=st.integers(1, 3),
    pad=st.integers(0, 2),
    dilation=st.integers(1, 2),
    ceil_mode=st.booleans(),
)
def test_a_window_is_accepted_exactly_if_it_fits(op, width, stride, pad, dilation, ceil_mode):
    function = {
        "conv": lambda x: f.conv1d(x[:, 0], torch.ones(1, 9, width), None, stride, pad, dilation),
        "max": lambda x: f.max_pool2d(x, width, stride, pad, dilation, ceil_mode),
        "average": lambda x: f.avg_pool2d(x, width, stride, pad, ceil_mode),
    }[op]
    assume(not crashes(function, [torch.ones(2, 2, 9, 9)]))
    assert_exact(function, "a29b")


def test_the_reason_for_a_minimum_is_not_shown_as_that_of_the_maximum():
    model = module_of(lambda self, x: x.amax())
    program = ek.export(model, (torch.ones(3),), dynamic_shapes="n", dims={"n": (0, 9)})
    assert "n  between 1 (amax needs an element) and 9\n" in f"{contract_of(program)}\n"
