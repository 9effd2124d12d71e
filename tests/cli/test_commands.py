import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2

import exportkit as ek
from exportkit._cli.commands import main
from tests.contract.support import error_text, exported
from tests.contract.written import tensor, written
from tests.support.programs import module_of

REST = ["extra.mask=4x8"]


def forward(self, ids, extra, scale):
    return ids * extra["mask"] * scale


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    axes = {0: Dim("batch", min=1, max=64), 1: Dim("seq", min=1, max=512)}
    example = (torch.ones(2, 3, dtype=torch.int64), {"mask": torch.ones(2, 3)}, 2)
    program = ek.export(module_of(forward), example, dynamic_shapes=[axes, {"mask": axes}, None])
    path = tmp_path_factory.mktemp("cli") / "my model.pt2"
    torch.export.save(program, path)
    return path


def run(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


def test_inspect_as_a_process_without_torch(file):
    command = [sys.executable, "-X", "importtime", "-m", "exportkit", "inspect", file]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == [
        "Inputs",
        "  ids            i64[batch, seq]  cpu",
        "  extra['mask']  f32[batch, seq]  cpu",
        "  scale          2",
        "Outputs",
        "  output  f32[batch, seq]  cpu",
        "Dims",
        "  batch  between 1 and 64",
        "  seq    between 1 and 512",
    ]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "sympy", "numpy"}


def test_diff_as_a_process_without_torch(file, tmp_path):
    narrow = tmp_path / "narrow.json"
    narrow.write_text(ek.InputContract.from_file(file).restrict(dims={"seq": (1, 8)}).to_json())
    command = [sys.executable, "-X", "importtime", "-m", "exportkit", "diff", file, narrow]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    message = "axis 1 was between 1 and 512, and is now between 1 and 8"
    assert result.returncode == 1
    assert result.stdout == f"1 breaking change\n  ids: {message}; try batch = 1 and seq = 9\n"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "sympy", "numpy"}

    change = {"kind": "range", "path": "ids", "breaking": True, "message": message}
    changes = [change | {"sizes": {"batch": 1, "seq": 9}}]
    assert json.loads(run("diff", file, narrow, "--json")[1]) == {"ok": False, "changes": changes}
    assert run("diff", narrow, file)[0] == 0
    narrow.write_text("{")
    assert run("diff", file, narrow)[0] == 2


def test_one_program_of_several_is_picked_by_name(tmp_path):
    sizes, path = {"prefill": 8, "decode": 1}, tmp_path / "both.pt2"
    programs = {name: exported(lambda self, x: x + 1, torch.ones(n)) for name, n in sizes.items()}
    package_pt2(str(path), exported_programs=programs)
    for name, size in sizes.items():
        assert ek.InputContract.from_file(path, name=name).inputs["x"].shape == (size,)
        assert f"x  f32[{size}]" in run("inspect", path, "--name", name)[1]
        assert run("check", path, f"x={size}", "--name", name)[0] == 0
        assert run("diff", path, path, "--name", name)[0] == 0
    assert run("diff", path, path, "--name", "prefill", "--name", "decode")[0] == 1
    for words in ([], ["--name", "encode"]):
        code, output = run("inspect", path, *words)
        assert code == 2
        assert "decode and prefill" in output


def test_inspect_json_is_the_contract_file(file):
    assert run("inspect", file, "--json") == (0, ek.InputContract.from_file(file).to_json())


def test_a_name_that_the_terminal_cannot_encode(tmp_path):
    (path := tmp_path / "c.json").write_text(written({"\u5f20": tensor(2)}, {}).to_json())
    assert (
        "\\u5f20  f32[2]" in CliRunner(charset="cp1252").invoke(main, ["inspect", str(path)]).output
    )


def test_inspect_marks_an_input_that_is_never_read(tmp_path):
    x = torch.ones(2)
    torch.export.save(exported(lambda self, a, b: a - b, x, x), tmp_path / "m.pt2")
    _, output = run("inspect", tmp_path / "m.pt2")
    assert output.count("cpu  never read") == 1
    assert "export again with a clone" in output


@pytest.mark.parametrize(
    "words",
    [
        *["ids=i64[4,8]", "ids=int64[4, 8]", "ids=torch.int64[4,8]", "ids=long[4,8]", "ids=4x8"],
        *["ids=4X8", "ids=4\N{MULTIPLICATION SIGN}8", "ids=4,8", "ids=[4, 8]", "ids=(4, 8)"],
        *["ids=I64[4,8]", "ids=4x8xi64", "ids=4x8:int64", "ids=i64:4x8", "ids = i64 [4, 8]"],
        "ids=torch.Size([4, 8])",
    ],
)
def test_spellings_of_a_shape(file, words):
    for typed in ([words], words.split()):
        assert run("check", file, *typed, *REST) == (0, "The inputs are valid.\n")
        assert "batch is 4" in run("check", file, *typed, "extra.mask=5x8")[1]


@pytest.mark.parametrize("path", ["extra['mask']", 'extra["mask"]', "extra[mask]", "extra/mask"])
def test_spellings_of_a_path(file, path):
    assert run("check", file, "ids=4x8", f"{path}=fp32[4,8]", "scale=2")[0] == 0


shapes = st.lists(st.sampled_from([0, 1, 4, 65, 600]), min_size=1, max_size=2)


@given(shapes, shapes, st.sampled_from(["int64", "bfloat16"]), st.sampled_from([2, 2.0, None]))
def test_the_report_is_that_of_a_real_call(file, ids, mask, dtype, scale):
    contract = ek.InputContract.from_file(file)
    call = (torch.ones(ids, dtype=getattr(torch, dtype)), {"mask": torch.ones(mask)}, scale)
    expected = (0, "The inputs are valid.\n")
    if contract.violations(*call):
        expected = (1, error_text(contract.check, *call) + "\n")
    assert (
        run("check", file, f"ids={dtype}{ids}", f"extra.mask={mask}", f"scale={scale}") == expected
    )


def test_json_result_and_options(file):
    status, output = run("check", file, "ids=f32[4,8]", "extra.msk=4x8", "--json")
    found = [(v["code"], v["path"], v["actual"]) for v in json.loads(output)["violations"]]
    assert (status, json.loads(output)["ok"]) == (1, False)
    assert found == [
        ("signature", "extra.msk", "extra.msk"),
        ("dtype", "ids", "torch.float32"),
        ("signature", "extra['mask']", None),
    ]
    assert run("check", file, "ids=f32[4,8]", *REST, "--ignore", "dtype")[0] == 0


def test_strict_and_aliases(tmp_path):
    x, file = torch.ones(2), tmp_path / "contract.json"
    program = exported(lambda self, a, b: a - b, x, x, shapes=[[Dim.DYNAMIC]] * 2)
    file.write_text(ek.InputContract.from_program(program).to_json())
    assert run("check", file, "a=1", "b=1")[0] == 0
    assert "must be at least 2" in run("check", file, "a=1", "b=1", "--strict")[1]
    np.savez(tmp_path / "in.npz", a=x, b=x + 1)
    assert "must be equal to a" in run("check", file, tmp_path / "in.npz")[1]


def test_inputs_from_files(file, tmp_path):
    tensors = {"ids": torch.ones(4, 600, dtype=torch.int64), "extra.mask": torch.ones(4, 600)}
    safetensors.torch.save_file(tensors, tmp_path / "lr=1.SafeTensors")
    arrays = {"ids": np.ones((4, 600), ">i8"), "extra.mask": np.ones((4, 600), "f4", order="F")}
    np.savez_compressed(tmp_path / "in.npz", scale=2, **arrays)
    expected = run("check", file, "ids=4x600", "extra.mask=4x600")
    assert "seq must be between 1 and 512" in expected[1]
    assert run("check", file, tmp_path / "lr=1.SafeTensors") == expected
    assert run("check", file, tmp_path / "in.npz") == expected
    with zipfile.ZipFile(tmp_path / "in.npz", "a") as archive:
        archive.writestr("__MACOSX/._ids.npy", "?")
    assert run("check", file, (tmp_path / "in.npz").rename(tmp_path / "a.safetensors")) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ids=4xeight?"], "cannot read the shape in ids=4xeight?"),
        (["ids=4 8"], "cannot read the shape"),
        (["ids=i65[4]"], "unknown dtype i65"),
        (["ids=i64[4,1,024]"], "thousands separators"),
        (["ids=99999999999x99999999999"], "no tensor can be as large"),
        (["ids=4", "ids=5"], "ids is given twice"),
        (["4x8"], "give PATH=SHAPE"),
        (["absent.npz"], "cannot read absent.npz"),
        (["junk.safetensors"], "cannot read junk.safetensors"),
        (["pointer.safetensors"], "a Git LFS pointer"),
        (["checkpoint.npz"], "a checkpoint from torch.save"),
        (["pickled.npz"], "cannot read pickled.npz"),
        (["--ignore", "colour"], "'colour' is not one of"),
    ],
)
def test_bad_usage_is_one_message(file, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk.safetensors").write_text("junk")
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save({}, "checkpoint.npz")
    np.savez("pickled.npz", ids=np.array([{}]))
    status, output = run("check", file, *words)
    assert status == 2
    assert message in output


def test_a_bad_file_and_the_version(tmp_path):
    torch.save({}, tmp_path / "m.pt2")
    status, output = run("inspect", tmp_path / "m.pt2")
    assert (status, output.count("\n")) == (2, 1)
    assert "a checkpoint from torch.save" in output
    assert run("inspect", tmp_path / "absent.pt2")[0] == 2
    code, output = run("--version")
    assert code == 0 and output.startswith(f"exportkit, version {ek.__version__}\ncheck: ")


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4',",
        "{[]: 1}",
        "{'descr': (), 'fortran_order': False, 'shape': (1,)}",
        f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({10**30},)}}",
    ],
)
def test_a_damaged_array_header(file, header, tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        size = len(header).to_bytes(2, "little")
        archive.writestr("ids.npy", b"\x93NUMPY\x01\x00" + size + header.encode())
    code, output = run("check", file, tmp_path / "in.npz")
    assert (code, "cannot read" in output) == (2, True)
