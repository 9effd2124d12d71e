"""Contract files and archives give the live contract, and bad ones get a `FormatError`."""

import collections
import contextlib
import copy
import dataclasses
import enum
import io
import json
import pickle
import re
import subprocess
import sys
import tarfile
import zipfile
from importlib import resources
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch._export.serde import serialize
from torch.export import Dim
from torch.utils import _pytree as pytree

import exportkit as ek
from exportkit._contract.contract import plan_of
from exportkit._contract.read import saved_program
from tests.contract.support import DYNAMIC, codes, error_text, exported, from_archive, vectors
from tests.support import models
from tests.support.programs import module_of
from tests.support.properties import examples

SAVED = Path(__file__).parent / "saved"
SCHEMA = json.loads(
    (resources.files("exportkit._contract.json") / "contract-2.schema.json").read_text()
)


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@ek.register_dataclass(name="saved.Options")
@dataclasses.dataclass
class Options:
    scale: torch.Tensor
    mode: Mode = Mode.FAST


class Box:
    def __init__(self, item):
        self.item = item


Point = collections.namedtuple("Point", "x y")
pytree._register_namedtuple(Point, serialized_type_name="saved.Point")
pytree.register_pytree_node(
    Box,
    lambda box: ([box.item], None),
    lambda items, _: Box(*items),
    serialized_type_name="saved.Box",
    flatten_with_keys_fn=lambda box: ([(pytree.SequenceKey(0), box.item)], None),
)


def forward(self, x, pairs, steps, tree, *, options, gain):
    y = x.sum() + pairs.sum() + steps + tree["it's"][0].x.sum() + tree[3].item.sum()
    return y * options.scale * (1 if x.shape[0] < x.shape[1] else 2)


def call(rows=3, columns=5, pairs=8, steps=4, mode=Mode.FAST):
    tree = {"it's": [Point(torch.ones(2), None)], 3: Box(torch.ones(2, dtype=torch.int8))}
    kwargs = {"options": Options(torch.ones(()), mode), "gain": float("nan")}
    return (torch.ones(rows, columns), torch.ones(pairs), steps, tree), kwargs


@pytest.fixture(scope="module")
def program():
    shapes = torch.export.ShapesCollection()
    (x, pairs, _, tree), kwargs = call()
    shapes[x] = {0: Dim.DYNAMIC(max=9), 1: DYNAMIC}
    shapes[pairs] = {0: 2 * Dim("half", min=1, max=50)}
    shapes[steps := torch.export.dynamic_shapes._IntWrapper(4)] = DYNAMIC
    return ek.export(module_of(forward), (x, pairs, steps, tree), kwargs, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def live(program):
    return ek.InputContract.from_program(program)


@pytest.fixture(scope="module")
def archive(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, name="file", **options):
        (folder / name).write_bytes(content)
        return ek.InputContract.from_file(folder / name, **options)

    return read


@pytest.fixture(scope="module")
def stored(live, archive, read):
    return ek.InputContract.from_json(live.to_json()), read(archive)


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as out:
        for name, content in members.items():
            out.writestr(name, content)
    return file.getvalue()


def model_json(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        return json.loads(file.read("archive/models/model.json"))


def with_model(model):
    return zipped({"archive/models/model.json": json.dumps(model)})


sizes = st.integers(0, 11)


@examples(200)
@example(1, 3, 2, 0, Mode.FAST)
@example(1, 2, 2, 0, Mode.FAST)
@given(sizes, sizes, sizes, st.sampled_from([-1, 0, 7, 1.5]), st.sampled_from(Mode))
def test_live_json_and_archive_agree(live, stored, rows, columns, pairs, steps, mode):
    args, kwargs = call(rows, columns, pairs, steps, mode)
    expected = live.violations(*args, **kwargs)
    fits = 1 <= rows < columns and rows <= 9 and columns >= 3  # torch records that last bound.
    valid = fits and pairs in (2, 4, 6, 8, 10) and steps in (0, 7)
    assert (not expected) == (valid and mode is Mode.FAST)
    for contract in stored:
        assert contract.violations(*args, **kwargs) == expected


def test_the_text_is_stable_and_fits_the_published_schema(live, stored):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    jsonschema.validate(json.loads(live.to_json()), SCHEMA)
    assert [contract.to_json() for contract in stored] == [live.to_json()] * 2


def test_a_version_1_file_still_opens(monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.inputs.test_files", sys.modules[__name__])
    contract = ek.InputContract.from_file(SAVED / "contract-1.json")
    assert contract.dims["half"] == ek.DimRange("half", 1, 50)
    for changes, expected in [
        ({}, []),
        ({"rows": 1}, []),
        ({"rows": 6}, ["guard"]),
        ({"pairs": 7, "steps": 0.5, "mode": Mode.EXACT}, ["size", "type", "value"]),
    ]:
        args, kwargs = call(**changes)
        assert codes(contract, *args, **kwargs) == expected


def test_a_version_2_file_still_opens():
    contract = ek.InputContract.from_file(SAVED / "contract-2.json")
    assert str(contract).splitlines() == [
        "Inputs",
        "  ids    i64[batch, seq]  cpu",
        "  cache  f32[4]           cpu",
        "Outputs",
        "  output['hidden']  f32[batch, seq, 4]  cpu",
        "  output['found']   i64[?, 2]           cpu  ? depends on data",
        "  output['hashed']  f32[batch, seq, 4]  cpu",
        "Mutates",
        "  cache  an input",
        "  calls  in the model",
        "Dims",
        "  batch  between 1 and 8",
        "  seq    between 1 and 15 (the rows of positions.weight)",
        "Conditions",
        "  batch*seq <= 100",
        "Elements",
        "  ids  between 0 and 9 (the rows of tokens.weight)",
        "Unproven",
        "  embedding in tokens: an index may lie outside the rows of tokens.weight",
        "Options",
        "  checks values",
    ]
    ids, cache = torch.tensor([[1, 9]]), torch.zeros(4)
    assert codes(contract, ids, cache) == []
    assert codes(contract, ids + 1, cache) == ["element"]


def test_options_and_aliases_are_stored(read):
    x = torch.ones(2)
    program = exported(lambda self, a, b: a - b, x, x, shapes=[[DYNAMIC], [DYNAMIC]])
    text = ek.InputContract.from_program(program, strict=True, ignore=["dtype"]).to_json()
    contract = read(text.encode(), ignore=["device"])
    assert str(contract).endswith("Options\n  strict\n  ignores device\n  ignores dtype")
    assert codes(contract, x.double(), x.double() + 1) == ["aliased"]
    assert codes(contract, x[:1], x[:1]) == ["range"]


def test_assertions_inside_a_block_are_read():
    def forward(self, x):
        with torch.no_grad():
            return x.reshape(3, -1) + 1

    options = {"shapes": [[DYNAMIC]], "prefer_deferred_runtime_asserts_over_guards": True}
    program = exported(forward, torch.ones(12), **options)
    for contract in (ek.InputContract.from_program(program), from_archive(program)):
        assert codes(contract, *vectors(9)) == []
        assert "% 3 == 0" in error_text(contract.check, torch.ones(10))


def test_the_archive_of_a_transformer():
    program = models.build("bert", layers=1).export(export=ek.export)
    assert from_archive(program).to_json() == ek.InputContract.from_program(program).to_json()


def test_reading_imports_no_torch_and_opens_no_other_member(archive, tmp_path):
    members = {"m/models/model.json": json.dumps(model_json(archive)), "m/data/weights/w": "?"}
    content = zipped(members, zipfile.ZIP_STORED)
    (tmp_path / "m.pt2").write_bytes(content.replace(b"w?", b"w!"))  # Reading it would fail.
    code = (
        "import sys, exportkit; print(exportkit.InputContract.from_file(sys.argv[1]).dims['half']);"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.pt2"], text=True)
    assert output == "half: between 1 and 50\n"


def test_dtype_and_layout_numbers_are_torchs():
    for ours, theirs in [
        (saved_program.DTYPES, serialize._TORCH_TO_SERIALIZE_DTYPE),
        (saved_program.LAYOUTS, serialize._TORCH_TO_SERIALIZE_LAYOUT),
    ]:
        names = {int(number): str(value).removeprefix("torch.") for value, number in theirs.items()}
        assert names.items() <= ours.items()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), indent="\t").encode(),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    ],
)
def test_files_as_people_save_them(live, read, save):
    assert plan_of(read(save(live.to_json()), "CONTRACT.JSON")).spec == plan_of(live).spec


def test_text_with_a_byte_order_mark(live):
    assert plan_of(ek.InputContract.from_json("\ufeff" + live.to_json())).spec == plan_of(live).spec


def written(save, value):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (written(torch.save, {}), "a checkpoint from torch.save"),
        (written(lambda x, file: np.savez(file, x), [1]), "a NumPy .npz file"),
        (written(lambda x, file: np.save(file, x), [1]), "a NumPy array"),
        (safetensors.torch.save({"x": torch.ones(1)}), "a safetensors file"),
        (safetensors.torch.save({}), "a safetensors file"),  # It starts as an ONNX model does.
        (pickle.dumps({}), "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"<!doctype html>", "a web page"),
        (b'{"model_type": "bert"}', "the configuration of a transformers model"),
        (b"[1]", 'lacks "format"'),
        (b'{"format": "exportkit.contract", "version": 3}', "version 3, but .* upgrade"),
        (b'{"format": "exportkit.contract", "vers', "is damaged: .* line 1"),
        (b'{"strict": true, "strict": false}', "'strict' is given twice"),
        (b"[" * 100_000, "nested too deeply"),
        (zipped({"m/data/aotinductor/model/a.so": ""}), "an AOTInductor package"),
        (zipped({"model.pt2": ""}), "has to be unpacked"),
        (zipped({"model.onnx": ""}), "has to be unpacked"),
        (zipped({"m\\models\\model.json": ""}), "backslashes"),
        (tarfile.TarInfo("model.pt2").tobuf(), "a tar archive"),
        (bytes(99), "filled with zeros"),
        (zipped({"m/models/a.json": "", "m/models/b.json": ""}), "several programs, a and b"),
        (zipped({"m/models/model.json": "{}"})[:-9], "damaged or cut short"),
        (with_model({"schema_version": {"major": 9}}), "torch's format 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named(read, content, words):
    with pytest.raises(ek.FormatError, match=f"cannot read .*file: .*{words}"):
        read(content)


def tensor(*shape):
    return {"kind": "tensor", "dtype": "float32", "device": "cpu", "layout": "strided"} | {
        "shape": list(shape)
    }


def listing(*children):
    return {"kind": "sequence", "type": "builtins.list", "children": list(children)}


def document(value, *dims, **rest):
    arguments = [{"name": "x", "keyword": False, "value": value}]
    ranges = [{"name": name, "min": 0, "max": None} for name in dims]
    head = {"format": "exportkit.contract", "version": 1}
    return json.dumps({**head, "arguments": arguments, "dims": ranges, **rest})


def guarded(*tests):
    return document(tensor("n"), "n", conditions=[{"test": t, "code": "guard"} for t in tests])


def nested(depth):
    return listing(nested(depth - 1)) if depth else tensor()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (document(listing(tensor(-1))), "at arguments[0].value.children[0].shape[0]: -1 is less"),
        (document(tensor("n")), "n is used, but not listed"),
        (document(tensor(1), "n"), "n is not in the size of any input"),
        (document(tensor("n*m"), "n", "m"), "cannot be found"),
        (document(tensor(), aliases=[{"paths": ["x", "y"], "mutated": False}]), "y is not the"),
        (guarded("__import__('os').getcwd()"), "is not a known function"),
        (guarded("n < 9**9**9"), "too large"),
        (guarded("n" + " " * 20_000), "longer than 20,000"),
        (guarded(*(f"n > {i:<19000}" for i in range(60))), "1,000,000 characters in all"),
        (document(nested(65)), "64 levels"),
        (document(listing(*[{}] * 20_001)), "more than 20,000 items"),
        (document(tensor()) + " " * 2**25, "larger than 32 MiB"),
    ],
    ids=lambda value: value if len(value) < 70 else "",
)
def test_nonsense_and_limits(text, words):
    with pytest.raises(ek.FormatError, match=re.escape(words)):
        ek.InputContract.from_json(text)


def test_the_deepest_nesting_reads_back():
    assert len(ek.InputContract.from_json(document(nested(64))).inputs) == 1


def test_an_archive_that_unpacks_past_the_limit(read):
    content = bytearray(with_model({}))
    size = content.rindex(b"PK\x01\x02") + 24  # The unpacked size in the central directory.
    content[size : size + 4] = (2**29).to_bytes(4, "little")
    with pytest.raises(ek.FormatError, match="more than 256 MiB"):
        read(content)


def places(data):
    """Each (container, key) in JSON data."""
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    return [place for key in keys for place in [(data, key), *places(data[key])]]


JUNK = [None, True, -1, 2.0, 1.5, 10**30, "", "n", "half", "1 +", "a.b", [], {}, [[]], {"dict": 1}]


def mutated(data, random):
    data = copy.deepcopy(data)
    for _ in range(random.randint(1, 2)):
        if not data:  # An earlier change has removed the only key.
            break
        (holder, key), (other, other_key) = random.choices(places(data), k=2)
        if random.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(random.choice([random.choice(JUNK), other[other_key]]))
    return data


def assert_refused_or_usable(open_contract):
    try:
        contract = open_contract()
    except ek.FormatError as error:
        assert len(str(error)) < 1000
        return
    assert str(contract).startswith("Inputs")
    jsonschema.validate(json.loads(contract.to_json()), SCHEMA)
    args, kwargs = call()
    try:
        assert isinstance(contract.violations(*args, **kwargs), tuple)
        assert all(map(str, contract.inputs.values()))
    except ek.UnsupportedError as error:
        assert "cannot be checked here" in str(error)


randoms = st.randoms(use_true_random=True)


@examples(100)
@given(randoms)
def test_a_mutated_contract_is_refused_or_usable(live, random):
    text = json.dumps(mutated(json.loads(live.to_json()), random))
    assert_refused_or_usable(lambda: ek.InputContract.from_json(text))


@examples(30)
@given(randoms)
def test_a_mutated_archive_is_refused_or_usable(archive, read, random):
    model = model_json(archive)
    model["graph_module"]["graph"]["nodes"][3:] = []
    content = bytearray(with_model(mutated(model, random)))
    if random.random() < 0.3:
        content[random.randint(-150, 60)] = random.randrange(256)
    assert_refused_or_usable(lambda: read(content))


@pytest.mark.parametrize("name", ["m", "extra"])
def test_extra_files_are_not_the_program(name, tmp_path):
    extras = dict.fromkeys(["models/model.json", "models/other.json", "archive_format"], "{}")
    path = tmp_path / f"{name}.pt2"
    torch.export.save(exported(lambda self, x: x + 1, *vectors(2)), path, extra_files=extras)
    assert list(ek.InputContract.from_file(path).inputs) == ["x"]


def test_two_saved_programs_in_one_zip_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"{name}/models/model.json", "{}")
    with pytest.raises(ek.FormatError, match="several saved programs, in a and b"):
        ek.InputContract.from_file(tmp_path / "both.zip")


operands = st.sampled_from(["k", "k", "0", "2", "-1", "0.5", "True", "2**62", "10**30"])
formulas = st.one_of(
    st.sampled_from([0, -1, 2**62, 10**30]),
    st.builds("({}){}({})".format, operands, st.sampled_from([*"+-*/%&<", "//", "**"]), operands),
    st.builds("{}(k - {})".format, st.sampled_from(["sqrt", "log", "float", "acos"]), operands),
)
edited = st.sampled_from(["size", "stride", "int", "condition", "min", "max"])


@examples(100)
@given(st.dictionaries(edited, formulas, min_size=1, max_size=2), st.booleans())
@example({"stride": "k//0"}, False)
def test_an_edited_formula_gives_a_valid_sample_or_our_own_error(edits, strict):
    new = {"size": 3, "stride": 3, "int": "k", "condition": "k > 0", "min": 1, "max": 4} | edits
    tensor = {"kind": "tensor", "dtype": "float32", "device": "cpu", "layout": "strided"}
    tensor |= {"shape": ["k", new["size"]], "strides": [new["stride"], 1]}
    number = {"kind": "number", "type": "int", "size": new["int"]}
    document = {
        "format": "exportkit.contract",
        "version": 1,
        "arguments": [
            {"name": "x", "keyword": False, "value": tensor},
            {"name": "n", "keyword": False, "value": number},
        ],
        "dims": [{"name": "k", "min": new["min"], "max": new["max"]}],
        "conditions": [{"test": new["condition"], "code": "guard"}],
        "strict": strict,
    }
    with contextlib.suppress(ek.ExportKitError):
        contract = ek.InputContract.from_json(json.dumps(document))
        assert str(contract).startswith("Inputs")
        assert list(contract.inputs) == ["x", "n"]
        assert isinstance(contract.violations(torch.ones(2, 3), 2), tuple)
        args, _ = contract.sample()
        assert contract.violations(*args) == ()
