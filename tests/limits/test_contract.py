"""What a contract says of its limits, and when it holds calls to them."""

import copy
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import exportkit as ek
from exportkit._contract.contract import checker_of
from exportkit.testing import inputs
from tests.contract.support import codes, error_text, from_archive
from tests.limits.support import (
    Counting,
    Tagger,
    contract_of,
    ends,
    every_form,
    ids_of,
    lookup,
    section,
)
from tests.support.programs import module_of
from tests.support.properties import examples

SAVED = Path(__file__).parent.parent / "contract" / "saved"


@pytest.fixture(scope="module")
def tagger():
    return Tagger().exported()


def test_the_printed_contract(tagger):
    assert str(contract_of(tagger)).splitlines() == [
        "Inputs",
        "  ids  i64[batch, seq]  cpu",
        "Outputs",
        "  output  f32[batch, seq, 2]  cpu",
        "Dims",
        "  batch  between 1 and 64",
        "  seq    between 1 and 12 (the rows of positions.weight)",
        "Elements",
        "  ids  between 0 and 49 (the rows of tokens.weight)",
    ]


def test_one_message_has_the_size_and_the_first_bad_element(tagger):
    ids = ids_of(4, 20)
    ids[2, 17], ids[3, 0] = 53, -1
    for refuse in (contract_of(tagger, values=True).check, ek.checked_module(tagger)):
        assert error_text(refuse, ids).splitlines() == [
            "2 problems with the inputs",
            "",
            "  ids: expected i64[batch, seq], got i64[4, 20]",
            "    axis 1 is 20, but seq must be between 1 and 12 (the rows of positions.weight)",
            "    element [2, 17] is 53, but must be between 0 and 49 (the rows of tokens.weight)",
        ]


def test_the_fields_of_a_violation(tagger):
    (found,) = contract_of(tagger, values=True).violations(torch.tensor([[3, -2]]))
    assert (found.code, found.path, found.expected, found.actual) == ("element", "ids", (0, 49), -2)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, [tuple(x.shape) for x in args if isinstance(x, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


def test_no_data_is_read_unless_it_is_asked_for(tagger):
    contract, bad = contract_of(tagger), torch.full((2, 3), 50)
    with Ops() as ops:
        contract.check(bad)
        assert contract.violations(bad) == ()
        contract.bind(ids=bad)
    assert ops.seen == []


def test_checking_values_makes_one_pass(tagger):
    contract, ids = contract_of(tagger, values=True), ids_of(8, 12)
    with Ops() as ops:
        assert checker_of(contract).in_python((ids,), {})  # The check in C runs no op at all.
    assert [op for op, shapes in ops.seen if (8, 12) in shapes] == [torch.ops.aten.aminmax.default]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_all_inputs_on_an_accelerator_cost_one_synchronization():
    model = module_of(lambda self, a, b: self.t(a) + self.t(b), t=nn.Embedding(9, 2)).cuda()
    call = [ids_of(2, 3).cuda() for _ in range(2)]
    contract = ek.InputContract.from_program(ek.export(model, tuple(call)), values=True)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as warnings:
            contract.check(*call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(warnings) == 1


def test_meta_and_fake_tensors_have_no_values(tagger):
    contract = contract_of(tagger, values=True, ignore=["device"])
    contract.check(torch.full((2, 3), 50, device="meta"))
    with FakeTensorMode():
        contract.check(torch.full((2, 3), 50))
        assert codes(contract, torch.full((2, 13), 50)) == ["range"]


def test_ignoring_elements(tagger):
    contract = contract_of(tagger, values=True, ignore="element")
    assert codes(contract, torch.full((2, 13), 50)) == ["range"]


@every_form
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, ids: self.table(ids - 2), (2, 11)),
        (lambda self, ids: self.table.weight[ids], (-10, 9)),
        (lambda self, ids: self.table(ids) + self.table.weight[:5][ids], (0, 4)),
        (lambda self, ids: self.table(ids.clamp(0, 9)), (None, None)),
        (lambda self, ids: self.table(ids.clamp(min=0)), (None, 9)),
        (lambda self, ids: self.table(ids % 10), (None, None)),
        (lambda self, ids: ids.float().gather(1, ids), (0, "n - 1")),
    ],
)
def test_bounds_on_elements(form, forward, expected):
    contract = contract_of(form(lookup(forward)))
    assert ends(contract, "ids") == expected
    assert contract.unproven == ()


def test_a_safe_condition_is_held_only_with_values():
    program, long = Counting().exported(), ids_of(1, 11)
    loose, tight = contract_of(program), contract_of(program, values=True)
    assert section(loose, "Safe conditions") == ["seq <= 9 (the rows of positions.weight)"]
    assert (codes(loose, long), codes(tight, long)) == ([], ["range"])
    assert (loose.dims["seq"].max, tight.dims["seq"].max) == (None, 9)


def test_an_op_that_cannot_be_followed_is_listed_and_given_no_limit():
    contract = contract_of(lookup(lambda self, ids: self.table(ids ^ 3)), values=True)
    assert contract.unproven == (
        "embedding in table: an index may lie outside the rows of table.weight (0 to 9)",
    )
    assert ends(contract, "ids") == (None, None)
    assert section(contract, "Unproven") == list(contract.unproven)


@pytest.mark.parametrize("form", [lambda p: p, lambda p: p.run_decompositions()])
def test_a_buffer_that_the_graph_writes_proves_nothing(form):
    def forward(self, ids):
        self.step.add_(1)
        return self.table(self.step) + ids.sum()

    model = module_of(forward, table=nn.Embedding(10, 2))
    model.register_buffer("step", torch.zeros(1, dtype=torch.int64))
    assert contract_of(form(ek.export(model, (ids_of(2, 3),)))).unproven


def test_a_chain_as_long_as_a_graph():
    def forward(self, ids):
        for _ in range(600):
            ids = ids + 1
        return self.table(ids)

    program = ek.export(module_of(forward, table=nn.Embedding(10, 2)), (ids_of(2, 3) - 600,))
    assert ends(ek.InputContract.from_program(program), "ids") == (-600, -591)


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(12, 2)
        self.register_buffer("order", torch.arange(2, 30)[None])

    def forward(self, ids):
        return self.positions(self.order[:, : ids.shape[1]])


@pytest.fixture
def stored(tmp_path):
    program = ek.export(Stored(), (ids_of(2, 3),), dynamic_shapes=[{1: Dim("seq", max=28)}])
    torch.export.save(program, tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def rewritten(path, keep):
    copy = path.with_name("copy.pt2")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in filter(keep, old.namelist()):
            new.writestr(name, old.read(name))
    return copy


def test_an_archive_gives_the_limit_of_a_stored_index_without_torch(stored):
    code = "import sys, exportkit as ek; print(ek.InputContract.from_file(sys.argv[1]).dims['seq'])"
    code += "; assert not {'torch', 'numpy'} & sys.modules.keys()"
    assert b"between 0 and 10" in subprocess.check_output([sys.executable, "-c", code, stored])


def test_only_the_index_buffer_is_needed(stored):
    with zipfile.ZipFile(stored) as archive:
        config = json.loads(archive.read("model/data/weights/model_weights_config.json"))["config"]
    table, order = (config[name]["path_name"] for name in ("positions.weight", "order"))
    contract = ek.InputContract.from_file(rewritten(stored, lambda name: not name.endswith(table)))
    assert (contract.dims["seq"].max, contract.unproven) == (10, ())
    contract = ek.InputContract.from_file(rewritten(stored, lambda name: not name.endswith(order)))
    assert (contract.dims["seq"].max, len(contract.unproven)) == (28, 1)


def test_options_are_stored_and_only_added_to(tagger, tmp_path):
    bad = torch.tensor([[50]])
    plain = ek.InputContract.from_program(tagger, ignore=["device"])
    added = ek.InputContract.from_json(plain.to_json(), values=True, ignore=["layout"])
    assert (codes(plain, bad), codes(added, bad)) == ([], ["element"])
    (tmp_path / "contract.json").write_text(added.to_json())
    for again in (
        ek.InputContract.from_file(tmp_path / "contract.json", values=False),
        pickle.loads(pickle.dumps(added)),
    ):
        assert section(again, "Options") == ["checks values", "ignores device", "ignores layout"]
        assert codes(again, bad) == ["element"]


def test_version_2_keeps_every_key_of_version_1():
    old = json.loads((SAVED / "contract-1.json").read_text())
    new = json.loads(ek.InputContract.from_file(SAVED / "contract-1.json").to_json())
    assert {key: new[key] for key in old} == {**old, "version": 2}


def test_a_version_1_file_vouches_for_nothing():
    old = ek.InputContract.from_file(SAVED / "contract-1.json", values=True)
    for contract in (old, ek.InputContract.from_json(old.to_json())):
        (line,) = contract.unproven
        assert "stored before limits were derived" in line


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": "tokens"}, "tokens is not the path of an integer tensor"),
        ({"max": "rows - 1"}, "rows is used, but not listed"),
        ({"max": "seq / 2"}, "must be whole numbers"),
        ({"max": "__import__('os')"}, "__import__"),
        ({"stretch": {"axis": 2, "start": 0, "stop": 1}}, "ids has no axis 2"),
        ({"min": [0]}, r"elements\[0\].min"),
    ],
)
def test_a_damaged_limit(tagger, change, message):
    document = json.loads(ek.InputContract.from_program(tagger).to_json())
    document["elements"][0] |= change
    with pytest.raises(ek.FormatError, match=message):
        ek.InputContract.from_json(json.dumps(document))


def test_samples_have_the_first_and_the_last_value(tagger):
    contract = from_archive(tagger)
    for seed in range(5):
        (ids,), _ = contract.sample({"seq": 4}, seed=seed)
        assert (ids.min(), ids.max()) == (0, 49)


def test_samples_have_sizes_at_which_the_dtype_holds_a_valid_index():
    def forward(self, ids):
        return self.table(ids.long() + ids.shape[0])

    model, ids = module_of(forward, table=nn.Embedding(6, 2)), torch.zeros(3, dtype=torch.uint8)
    contract = contract_of(ek.export(model, (ids,), dynamic_shapes="n"), values=True)
    calls = [contract.sample(seed=seed)[0] for seed in range(20)]
    assert max(len(model(*args)) for args in calls) == 5
    with pytest.raises(ek.InputError):
        contract.sample({"n": 6})


def test_the_strategy_draws_both_ends_and_nothing_outside(tagger):
    seen = set()

    @examples(25)
    @given(inputs(contract_of(tagger)))
    def draw(call):
        seen.update(call[0][0].flatten().tolist())

    draw()
    assert (min(seen), max(seen)) == (0, 49)


def test_verify_finds_a_program_that_is_wrong_for_the_last_id():
    model = Tagger()
    program = ek.export(copy.deepcopy(model), (ids_of(2, 3),))
    assert ek.verify(model, program).ok
    model.tokens.weight.data[-1] += 1
    assert not ek.verify(model, program).ok


def test_a_loss_allows_its_ignored_class():
    model = module_of(lambda self, scores, labels: functional.cross_entropy(scores, labels))
    contract = contract_of(ek.export(model, (torch.ones(2, 5), ids_of(2))), values=True)
    assert contract.inputs["labels"].ignore_index == -100
    contract.check(torch.ones(2, 5), torch.tensor([-100, 4]))
    assert error_text(contract.check, torch.ones(2, 5), torch.tensor([-100, -1])).endswith(
        "element [1] is -1, but must be between 0 and 4, or -100 (the classes of cross_entropy)"
    )
