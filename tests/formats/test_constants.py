import enum
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given

import exportkit as ek
from exportkit._formats.constants import decode, describe, encode
from exportkit._formats.layout import Layout, read_saved
from tests.pytree import strategies
from tests.pytree.strategies import Access, Mode, constants, exact, near_equal
from tests.support.properties import examples


@examples(100)
@given(constants)
def test_a_constant_survives_strict_json(value):
    text = json.dumps(encode(value), allow_nan=False)
    assert exact(decode(json.loads(text))) == exact(value)


@examples(100)
@given(constants)
def test_a_description_is_source_for_the_value(value):
    assert exact(eval(describe(encode(value)), vars(strategies))) == exact(value)


@examples(100)
@given(near_equal | constants, near_equal | constants)
def test_sameness_is_by_type_and_exact_value(first, second):
    same = exact(first) == exact(second)
    assert (json.dumps(encode(first)) == json.dumps(encode(second))) == same
    layouts = [Layout(("x", "k"), {"k": value}) for value in (first, second)]
    assert (layouts[0] == layouts[1]) == same
    assert (layouts[0] != layouts[1]) != same
    assert len(set(layouts)) == 2 - same


def test_descriptions():
    value = (Mode.FAST, Access(3), torch.float32, torch.device("cpu"), float("nan"), "it's")
    assert describe(encode(value)) == (
        """(Mode.FAST, Access(3), torch.float32, torch.device('cpu'), float('nan'), "it's")"""
    )


def test_enums_with_one_short_name_differ():
    assert encode(enum.Enum("Mode", "FAST", module="other").FAST) != encode(Mode.FAST)


@pytest.mark.parametrize("value", [torch.ones(1), np.float64(1), {1}, b"", len, Mode, [object()]])
def test_other_values_are_refused(value):
    with pytest.raises(ek.UnsupportedError, match="cannot be stored as a constant; use None"):
        encode(value)


@pytest.mark.parametrize(
    "data",
    [
        *[1.5, [], {}, {"float": "x"}, {"tuple": 1}, {"dict": [[1]]}, {"size": ["a"]}],
        *[{"dict": [[{"list": []}, 1]]}, {"dtype": "load"}, {"device": "abacus"}],
        {"enum": "json:loads", "member": "A"},
        {"enum": "tests.pytree.strategies:Mode", "member": "GONE"},
        {"enum": "tests.pytree.strategies:Mode", "bits": 1},
    ],
    ids=str,
)
def test_malformed_data_is_refused(data):
    with pytest.raises(ek.FormatError):
        decode(data)


def test_reading_imports_neither_torch_nor_a_named_module(tmp_path):
    (tmp_path / "named.py").write_text("import enum\nMode = enum.Enum('Mode', 'FAST')")
    script = f"""if True:
        import sys
        sys.path.append({str(tmp_path)!r})
        from exportkit import FormatError
        from exportkit._formats import constants
        from exportkit._formats import layout
        static = {{"a": {{"enum": "named:Mode", "member": "FAST"}}, "b": {{"dtype": "int8"}}}}
        _, static, *_ = layout.read_saved({{"exportkit": 1, "children": [], "static": static}})
        print(*map(constants.describe, static.values()))
        try:
            constants.decode(static["a"])
        except FormatError as error:
            print(error)
        print({{"torch", "named"}} & set(sys.modules))
        import named
        print(constants.decode(static["a"]) is named.Mode.FAST)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [
        "Mode.FAST torch.int8",
        "the enum Mode is not defined; import named first",
        "set()",
        "True",
    ]


def test_saved_contexts():
    saved = Layout(("x", "dtype", "y"), {"dtype": torch.int8}).saved()
    assert saved == {"exportkit": 1, "children": ["x", "y"], "static": {"dtype": {"dtype": "int8"}}}
    assert read_saved(saved)[:2] == (("x", "y", "dtype"), {"dtype": {"dtype": "int8"}})
    assert read_saved('[["x"], ["mask"]]')[:2] == (("x", "mask"), {"mask": None})


@pytest.mark.parametrize("context", [None, "null", '["a", "b"]', "lib.Pair", {"a": 1}])
def test_the_context_of_another_node_is_not_read(context):
    assert read_saved(context) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"exportkit": 3}, "format 3.*upgrade exportkit"),
        ({"exportkit": 2}, "damaged"),
        ({"exportkit": 2, "fields": [{"name": "a b"}]}, "damaged"),
        ({"exportkit": 2, "fields": [{"key": {"list": []}, "static": 1}]}, "damaged"),
        ({"exportkit": 2, "fields": [{"key": 1}, {"key": 1, "ignored": True}]}, "damaged"),
        ({"children": ["x", "x"]}, "damaged"),
        ({"children": [["x"]]}, "damaged"),
        ({"static": {"k": {"set": []}}}, "not a stored constant"),
    ],
)
def test_a_damaged_or_newer_context_is_refused(change, message):
    with pytest.raises(ek.FormatError, match=message):
        read_saved({"exportkit": 1, "children": [], "static": {}, **change})
