"""Bad conditions, contract files, archives and ONNX models get our own errors, in little memory."""

import contextlib
import json
import re
import shutil
import tracemalloc
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import exportkit as ek
from exportkit._export.shape_strings import read_shape
from exportkit._symbolic.expressions import render, symbols
from exportkit._symbolic.parse import parse
from tests.contract import written
from tests.contract.test_files import SAVED, document, guarded, listing, mutated, tensor, zipped
from tests.support.properties import examples

MODEL, WEIGHTS = "torch-2.13.0/models/model.json", "torch-2.13.0/data/weights"
CONFIG = f"{WEIGHTS}/model_weights_config.json"
with zipfile.ZipFile(SAVED / "torch-2.13.0.pt2") as _archive:
    MEMBERS = {name: _archive.read(name) for name in _archive.namelist()}

randoms = st.randoms(use_true_random=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("bad") / "file"


@contextlib.contextmanager
def under(megabytes):
    ek.InputContract.from_file(SAVED / "torch-2.13.0.pt2")  # Imports do not count.
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


def repeated(form, times):
    return form.format(repeated(form, times - 1)) if times else "n"


atoms = st.sampled_from(["n", "m", "0", "9", "-1", "0.5", "True", "9**9**9", "1e308", "9" * 150])
forms = st.sampled_from(
    [
        *(f"({{}}{sign}{{}})" for sign in (*"+-*/%&<", "//", "**", "<<", " or ", " if n else ")),
        *(f"{name}({{}},{{}})" for name in ("min", "round", "Rational", "Mul", "sqrt", "n.real")),
        *("(n<{}<{})", "Piecewise(({},{}))", "{}[{}]", "({} {}", "{}\0{}", "{}\ud800{}"),
    ]
)
texts = st.recursive(atoms, lambda x: st.builds(str.format, forms, x, x), max_leaves=6)


@examples(200)
@given(texts)
@example("Rational(0, 0)")
def test_a_condition_is_refused_or_can_be_stored(text):
    try:
        expr = parse(text)
    except ek.UnsupportedError as error:
        assert len(str(error)) < 1000
    else:
        assert symbols(parse(render(expr))) == symbols(expr)


@examples(200)
@example(["a", "...", "2 * b"], 4)
@given(st.lists(texts | st.sampled_from([*"_[](),*#", "..."]), max_size=3), st.integers(0, 3))
def test_a_shape_is_refused_or_has_every_axis(words, rank):
    try:
        assert len(read_shape(" ".join(words), rank)) == rank
    except ValueError as error:
        assert re.match(r"at axis|it has|it is longer|\S+ would name", str(error))


def with_buffer(**changes):
    config = json.loads(MEMBERS[CONFIG])
    meta = config["config"]["order"]["tensor_meta"]
    meta |= {key: [{"as_int": number} for number in value] for key, value in changes.items()}
    return zipped(MEMBERS | {CONFIG: json.dumps(config)})


def with_long_paths():
    model = json.loads(MEMBERS[MODEL])
    module, leaf = model["graph_module"], {"type": None, "context": None, "children_spec": []}
    signature = module["module_call_graph"][0]["signature"]
    tree = json.loads(signature["in_spec"])
    many = {"type": "builtins.list", "context": "null", "children_spec": [leaf] * 1000}
    tree[1]["children_spec"][0]["children_spec"] = [many]
    signature |= {"in_spec": json.dumps(tree), "forward_arg_names": ["x" * 10**5]}
    module["signature"]["input_specs"] = [{"constant_input": {"value": {"as_int": 1}}}] * 1000
    return zipped({MODEL: json.dumps(model)}, zipfile.ZIP_STORED)


ONES = listing(*[{"kind": "constant", "value": 1}] * 100)
LONG_KEY = {"kind": "mapping", "type": "builtins.dict", "keys": ["x" * 10**6], "children": [ONES]}
BOMBS = {
    "2,000 names and numbers": lambda: guarded(repeated("(0 < {} < n)", 24)),
    "more than 2,000 names": lambda: guarded(f"Add({'n,' * 9000})"),
    "128 factors": lambda: guarded("*".join(["n**4"] * 40)),
    "50 levels": lambda: guarded(repeated(f"Piecewise({'(1, n > 2), ' * 40}({{}}, n > 3))", 20)),
    "size or stride True": lambda: document(tensor("1 < 2")),
    "size or stride -3": lambda: document(tensor("-3")),
    "use shorter keys": lambda: document(LONG_KEY),
    "paths of the inputs and outputs": lambda: document(tensor(), version=2, outputs=LONG_KEY),
    "paths of the inputs": with_long_paths,
    "100,000 items": lambda: document(tensor(), version=2, unproven=[""] * 100_001),
    "it holds more than 4,194,304 values": lambda: b"[" + b"{}," * 2**21 + b"1]",
    "JSON holds more than": lambda: zipped({MODEL: b"[" + b"[]," * 10**6 + b"1]"}),
    "damaged or cut short": lambda: b"\x08\x0a\x3a\x00" + bytes(10**7),
}


@pytest.mark.parametrize("words", BOMBS)
def test_a_file_past_a_limit_is_refused_in_little_memory(path, words):
    content = BOMBS[words]()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with under(megabytes=48), pytest.raises(ek.FormatError, match=words):
        ek.InputContract.from_file(path)


@pytest.mark.parametrize(
    "changes", [{"sizes": [-1, 10**12], "strides": [0, 0]}, {"strides": [-1]}, {"sizes": [10**12]}]
)
def test_a_buffer_that_cannot_exist_proves_nothing(path, changes):
    path.write_bytes(with_buffer(**changes))
    with under(megabytes=8):
        (line,) = ek.InputContract.from_file(path).unproven
    assert "the rows of positions.weight" in line


@examples(60)
@given(randoms)
def test_a_mutated_contract_with_every_key_is_refused_or_can_be_stored(random):
    stored = json.loads((SAVED / "contract-2-every-key.json").read_text())
    try:
        contract = ek.InputContract.from_json(json.dumps(mutated(stored, random)))
    except ek.FormatError as error:
        assert len(str(error)) < 1000
    else:
        assert str(ek.InputContract.from_json(contract.to_json())) == str(contract)


@examples(25)
@given(randoms, st.sampled_from([MODEL, CONFIG]))
def test_an_archive_with_mutated_json_is_refused_or_read(path, random, name):
    changed = json.dumps(mutated(json.loads(MEMBERS[name]), random))
    path.write_bytes(zipped(MEMBERS | {name: changed}, zipfile.ZIP_STORED))
    with contextlib.suppress(ek.FormatError):
        assert str(ek.InputContract.from_file(path)).startswith("Inputs")


@examples(30, split=2)
@pytest.mark.parametrize("name", ["embedded-2.pt2", "embedded-2.onnx"])
@given(random=randoms)
def test_embedding_in_a_damaged_file_works_or_changes_nothing(path, name, random):
    contract = ek.InputContract.from_file(SAVED / name)
    content = bytearray((SAVED / name).read_bytes())
    # The directory of a zip archive is at its end, and the ports of an ONNX model are near that.
    for _ in range(random.randint(1, 3)):
        content[-random.randint(1, 1200 if name.endswith("pt2") else 4000)] = random.randrange(256)
    path.write_bytes(content)
    with contextlib.suppress(ek.FormatError):
        ek.InputContract.from_file(path)
    try:
        contract.embed(path)
    except ek.ExportKitError:
        assert path.read_bytes() == content
    else:
        assert ek.InputContract.from_file(path) == contract


@pytest.mark.parametrize(("field", "value"), [("flag_bits", 1), ("compress_type", 99)])
def test_embedding_in_an_archive_with_a_weight_that_cannot_be_unpacked(path, field, value):
    shutil.copy(SAVED / "torch-2.13.0.pt2", path)
    contract = ek.InputContract.from_file(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{WEIGHTS}/weight_9", "?")
        setattr(archive.getinfo(f"{WEIGHTS}/weight_9"), field, value)
    with pytest.raises(ek.FormatError, match=r"encrypted|compressed in a way"):
        contract.embed(path)


def test_nested_differences_are_read_at_once():
    assert symbols(parse(repeated("(n - 2*{})", 23))) == ["n"]


def test_a_long_chain_of_derived_sizes_is_refused():
    shapes = {f"x{i}": written.tensor(f"d{i} + d{i - 1}" if i else "d0") for i in range(70)}
    with pytest.raises(ek.ExportKitError, match="only from the one before"):
        written.written(shapes, {f"d{i}": (0, 9) for i in range(70)})
