"""A contract inside a saved program, and the guard of a plain callable."""

import json
import struct
import zipfile
from collections import OrderedDict

import pytest
import torch
from torch.export.pt2_archive._package import package_pt2

import exportkit as ek
from tests.contract.support import contract_of
from tests.contract.support import exported as export
from tests.guards.support import call, exported
from tests.support.programs import assert_same, module_of


@pytest.fixture(scope="module")
def served():
    return exported(writes=False)


@pytest.fixture
def path(served, tmp_path):
    torch.export.save(served[1], tmp_path / "model.pt2", extra_files={"notes": "mine"})
    return tmp_path / "model.pt2"


def test_a_saved_program_needs_no_contract(served, path):
    loaded, (args, kwargs) = ek.load(path), call()
    assert_same(loaded(*args, **kwargs), served[0](*args, **kwargs))
    assert loaded.contract.inputs["ids"].max_value == 9
    assert ek.verify(served[0], loaded, max_seconds=2).ok


def test_a_restriction_holds_after_shipping(served, path, tmp_path):
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    served[2].restrict(dims={"batch": (1, 3)}).embed(link)
    narrow = served[2].restrict(dims={"batch": (1, 2)}).rename({"batch": "rows"})
    narrow.embed(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert ek.InputContract.from_file(path) == ek.load(path).contract == narrow
    args, kwargs = call(3)
    with pytest.raises(ek.InputError, match="rows must be"):
        ek.load(path)(*args, **kwargs)
    extras = {"notes": ""}
    stock = torch.export.load(path, extra_files=extras).module()
    assert_same(stock(*args, **kwargs), served[0](*args, **kwargs))
    assert extras == {"notes": "mine", "exportkit.model.contract.json": narrow.to_json()}


def test_the_weights_stay_aligned(served, path):
    served[2].embed(path)
    content = path.read_bytes()
    for member in zipfile.ZipFile(path).infolist()[:-1]:
        lengths = struct.unpack_from("<2H", content, member.header_offset + 26)
        assert (member.header_offset + 30 + sum(lengths)) % 64 == 0


def test_a_contract_that_allows_more_than_the_program_is_refused(served, path):
    wide = json.loads(served[2].to_json())
    wide["dims"][0]["max"] = 99
    before = path.read_bytes()
    for other in (
        ek.InputContract.from_json(json.dumps(wide)),
        contract_of(lambda s, x: x, call()[0][0]),
    ):
        with pytest.raises(ek.GraphError, match="does not fit the saved program"):
            other.embed(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_each_program_of_an_archive_has_its_own_contract(tmp_path):
    programs = {name: export(lambda s, x: x + 1, torch.ones(n)) for name, n in (("a", 1), ("b", 2))}
    package_pt2(str(path := tmp_path / "both.pt2"), exported_programs=programs)
    ek.InputContract.from_program(programs["b"], strict=True).embed(path, name="b")
    assert ["strict" in str(ek.load(path, name=name).contract) for name in "ab"] == [False, True]
    with pytest.raises(ek.FormatError, match="several programs, a and b"):
        ek.load(path)


def test_a_contract_file_holds_no_model(served, tmp_path):
    (path := tmp_path / "contract.json").write_text(served[2].to_json())
    for attempt in (ek.load, served[2].embed):
        with pytest.raises(ek.FormatError, match="is no saved program"):
            attempt(path)


def test_any_callable_gets_the_call_as_it_was_exported(served):
    guarded = ek.guard(lambda *args, **kwargs: (args, kwargs), served[2])
    (ids, options, unused, image), kwargs = call()
    respelled = {"scale": 2.0, "weights": tuple(options["weights"])}
    given = guarded(image=image, unused=unused, options=respelled, ids=ids, **kwargs)
    assert_same(given, ((ids, options, unused, image), kwargs))
    with pytest.raises(ek.InputError, match=r"the rows of tokens\.weight"):
        guarded(ids + 10, options, unused, image, **kwargs)
    lax = ek.InputContract.from_json(served[2].to_json(), ignore=["element"])
    assert (
        ek.guard(lambda ids, *_, **__: ids.min(), lax)(ids + 10, options, unused, image, **kwargs)
        >= 10
    )


def test_a_model_keeps_the_name_contract_for_itself():
    model = module_of(lambda self, x: self.contract(x))
    model.contract = torch.nn.Linear(2, 2)
    module = ek.checked_module(ek.export(model, (torch.ones(2),)))
    assert module.contract.weight.equal(model.contract.weight)


def test_what_is_no_runtime_is_named(served):
    for runtime, advice in ((served[1], "checked_module"), ("model.pt2", "load opens a file")):
        with pytest.raises(TypeError, match=advice):
            ek.guard(runtime, served[2])


def test_a_callable_gets_keys_in_the_order_of_the_export():
    x = torch.ones(1)
    model = module_of(lambda self, pair, *, u, v: pair["a"] - pair["b"] + u - v)
    program = torch.export.export(model, ({"a": x + 1, "b": x + 2},), {"u": x + 3, "v": x + 4})
    guarded = ek.guard(lambda pair, **rest: [*pair, *rest], ek.InputContract.from_program(program))
    assert guarded({"b": x, "a": x}, v=x, u=x) == ["a", "b", "u", "v"]


def test_a_class_that_is_not_registered_is_named_with_the_way_out(tmp_path):
    program = torch.export.export(module_of(lambda self, x: OrderedDict(y=x + 1)), (torch.ones(2),))
    torch.export.save(program, tmp_path / "known.pt2")
    with zipfile.ZipFile(tmp_path / "known.pt2") as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(tmp_path / "unknown.pt2", "w") as new:
        for name, data in members.items():
            new.writestr(name, data.replace(b"collections.OrderedDict", b"library.Output"))
    with pytest.raises(ek.FormatError, match=r"library\.Output, which is not registered; first"):
        ek.load(tmp_path / "unknown.pt2")
