"""One small model for every runtime, and calls of it with generated sizes, strides and faults."""

from dataclasses import dataclass

import torch
from hypothesis import event
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.contract.support import laid_out
from tests.support.programs import assert_same

VOCABULARY, POSITIONS = 10, 6


class Served(nn.Module):
    """It has a container, constants, an unused input, a channels-last image, and a cache."""

    def __init__(self, writes):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 4), nn.Embedding(POSITIONS, 4)
        self.writes = writes
        self.requires_grad_(False).eval()

    def forward(self, ids, options, unused, image, *, cache):
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        hidden = hidden * options["weights"][0].unsqueeze(-1) * options["scale"]
        cache = cache.add_(hidden[0, 0, :3]) if self.writes else cache + 1
        rest = (cache * 2, None, ids.shape[0], image.relu(), hidden[0, :2].sum(0))
        return {"hidden": hidden, "rest": rest}


def call(batch=2, length=3):
    options = {"weights": [torch.randn(batch, length), None], "scale": 2.0}
    image = torch.randn(batch, 3, 2, 2).to(memory_format=torch.channels_last)
    args = (torch.randint(VOCABULARY, (batch, length)), options, torch.randn(5), image)
    return args, {"cache": torch.randn(3, 2).t()}


def exported(writes, transposed=True):
    """The model, its program and its contract. `transposed` is about the example of the cache."""
    torch.manual_seed(0)
    model, axes = Served(writes), {0: Dim("batch", min=0, max=4), 1: Dim("seq", min=1, max=8)}
    shapes = {"ids": axes, "options": {"weights": [axes, None], "scale": None}}
    shapes |= {"unused": None, "image": {0: axes[0]}, "cache": None}
    args, kwargs = call()
    kwargs = kwargs if transposed else {"cache": kwargs["cache"].contiguous()}
    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    return model, program, ek.InputContract.from_program(program)


class Subclass(torch.Tensor):
    pass


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "as exported": lambda x: x,
    "contiguous": torch.Tensor.contiguous,
    "transposed": lambda x: laid_out(x, list(reversed(range(x.dim())))),
    "sliced": lambda x: laid_out(x, list(range(x.dim())), step=2),
    "expanded": lambda x: x[..., :1].expand(x.shape),
    "misaligned": misaligned,
    "negated": lambda x: torch._neg_view(-x),
}
FAULTS = {
    "large id": lambda x: x["ids"][-1:, -1].fill_(VOCABULARY),
    "negative id": lambda x: x["ids"][:1, 0].fill_(-1),
    "dtype": lambda x: x.update(weights=x["weights"].double()),
    "rows": lambda x: x.update(weights=x["weights"].repeat(2, 1)),
    "rank": lambda x: x.update(image=x["image"].flatten(1)),
    "constant": lambda x: x.update(scale=3.0),
}


@dataclass
class Request:
    batch: int
    length: int
    layouts: list
    fault: str | None
    by_keyword: bool

    def spelled(self):
        (ids, options, unused, image), kwargs = call(self.batch, self.length)
        tensors = {"ids": ids, "weights": options["weights"][0], "image": image, **kwargs}
        pairs = zip(tensors.items(), self.layouts, strict=True)
        values = {name: LAYOUTS[layout](x.clone()) for (name, x), layout in pairs} | {"scale": 2.0}
        if self.fault:
            values["ids"] = values["ids"].clone()
            FAULTS[self.fault](values)
        options = {"weights": [values["weights"], None], "scale": values["scale"]}
        named = {"ids": values["ids"], "options": options, "unused": unused}
        named |= {"image": values["image"], "cache": values["cache"]}
        if self.by_keyword:
            return (), dict(reversed(named.items()))
        return tuple(named.values())[:-1], {"cache": values["cache"]}

    def is_good(self, writes):
        """The model slices two tokens, so torch's shapes do not hold for one."""
        fits = 1 <= self.batch <= 4 and 2 <= self.length <= POSITIONS
        return fits and not self.fault and not (writes and self.layouts[-1] == "expanded")


requests = st.builds(
    Request,
    st.integers(1, 4) | st.integers(0, 5),
    st.integers(2, POSITIONS) | st.integers(1, 9),
    st.lists(st.sampled_from(list(LAYOUTS)), min_size=4, max_size=4) | st.just(["as exported"] * 4),
    st.none() | st.none() | st.sampled_from(list(FAULTS)),
    st.booleans(),
)


def assert_eager_or_refused(guarded, model, request):
    """A good call gives eager's result and writes, and any other is refused and writes nothing."""
    args, kwargs = request.spelled()
    before = kwargs["cache"].clone()
    is_good = request.is_good(model.writes)
    event(f"good: {is_good}")
    try:
        result = guarded(*args, **kwargs)
    except ek.InputError:
        assert not is_good
        assert torch.equal(kwargs["cache"], before)
        return
    assert is_good
    assert_same(result, model(*args, **kwargs | {"cache": before}), rtol=1e-4, atol=1e-5)
    assert_same(kwargs["cache"], before)
