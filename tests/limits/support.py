import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportkit as ek
from tests.support.programs import assert_same, module_of, reloaded

FORMS = {
    "live": lambda program: program,
    "loaded": reloaded,
    "decomposed": lambda program: program.run_decompositions(),
    "frozen": ek.freeze,
    "deduplicated": ek.deduplicate_subgraphs,
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def contract_of(program, **options):
    """The live contract, once it is seen to be that of the archive too."""
    contract = ek.InputContract.from_program(program, **options)
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder, "model.pt2"))
        archived = ek.InputContract.from_file(Path(folder, "model.pt2"), **options)
    assert str(archived) == str(contract)
    assert ek.InputContract.from_json(contract.to_json()).to_json() == contract.to_json()
    return contract


def crashes(function, call):
    try:
        function(*call)
    except (IndexError, RuntimeError, ValueError):
        return True
    return False


def ends(contract, path):
    return contract.inputs[path].min_value, contract.inputs[path].max_value


def section(contract, title):
    """The lines under a title of the printed contract."""
    lines = [*str(contract).partition(f"\n{title}\n")[2].splitlines(), "end"]
    count = next(number for number, line in enumerate(lines) if not line.startswith(" "))
    return [" ".join(line.split()) for line in lines[:count]]


class Judge:
    """Holds `checked_module` and the stored contract to what the stock program does."""

    def __init__(self, model, program):
        self.model, self.stock = model, program.module()
        self.module = ek.checked_module(program)
        text = ek.InputContract.from_program(program).to_json()
        self.contract = ek.InputContract.from_json(text, values=True)

    @torch.no_grad()
    def runs(self, **call):
        """Whether the call runs. If it does not, both have refused it."""
        try:
            self.stock(**_cloned(call))
        except (IndexError, RuntimeError, AssertionError):
            with pytest.raises(ek.InputError):
                self.module(**_cloned(call))
            assert self.contract.violations(**call)
            return False
        result = self.module(**_cloned(call))
        try:
            expected = self.model(**_cloned(call))
        except (IndexError, RuntimeError, ValueError):
            # The model has a check that the graph lacks.
            expected = self.stock(**_cloned(call))
        assert_same(result, expected, rtol=1e-4, atol=1e-4)
        return True


def _cloned(call):
    return {name: value.clone() for name, value in call.items()}


def ids_of(*shape):
    return torch.randint(2, 5, shape)


def lookup(forward, *more, **attributes):
    """A program of `ids`, which has the shape [2, n], and of `self.table`, which has 10 rows."""
    model = module_of(forward, table=nn.Embedding(10, 2), **attributes)
    shapes = [{1: Dim("n", min=1)}, *[None] * len(more)]
    return ek.export(model, (ids_of(2, 6), *more), dynamic_shapes=shapes)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 2), nn.Embedding(12, 2)

    def forward(self, ids):
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))

    def exported(self):
        axes = {0: Dim("batch", min=1, max=64), 1: Dim("seq", min=1)}
        return ek.export(self, (ids_of(2, 3),), dynamic_shapes=[axes])


class Counting(Tagger):
    """Its positions count the tokens that are not padding, as RoBERTa's do. Padding is 1."""

    def forward(self, ids):
        is_token = (ids != 1).long()
        return self.tokens(ids) + self.positions(is_token.cumsum(1) * is_token + 2)
