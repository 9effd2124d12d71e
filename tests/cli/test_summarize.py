"""`exportkit summarize`."""

import json
import zipfile
from dataclasses import asdict

import pytest
import torch
from torch import nn

import exportkit as ek
from tests.cli.test_commands import run


@pytest.fixture(scope="module")
def program():
    model = nn.Sequential(nn.Embedding(50, 8), nn.BatchNorm1d(3).eval(), nn.Linear(8, 50))
    model[2].weight = model[0].weight
    ids = torch.ones(2, 3, dtype=torch.int64)
    return ek.export(model, (ids,), dynamic_shapes={"input": "batch _"}, dims={"batch": (1, 64)})


@pytest.fixture(scope="module")
def file(program, tmp_path_factory):
    torch.export.save(program, path := tmp_path_factory.mktemp("summarize") / "my model.pt2")
    return path


def edited(file, path, old, new):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            data = source.read(name)
            copy.writestr(name, data.replace(old, new) if name.endswith(".json") else data)
    return path


def test_a_file_gives_the_programs_summary(program, file):
    expected = ek.summarize(program, {"batch": 9})
    assert run("summarize", file) == (0, f"{ek.summarize(program)}\n")
    for words in (["batch=9"], ["batch", "=", "9"], ["batch=9,"]):
        assert run("summarize", file, *words, "--depth", 0) == (0, f"{expected.table(0)}\n")
    as_json = json.loads(run("summarize", file, "batch=9", "--json")[1])
    assert as_json == asdict(expected) | {"notes": []}


def test_the_classes_of_a_program_are_not_needed(file, tmp_path):
    structure = rb"\"type\": \"builtins.tuple\", \"context\": \"null\", \"children_spec\": [{"
    leaf = rb"[1, {\"type\": null, \"context\": null, \"children_spec\": []}]"
    wrapped = b"[1, {" + structure.replace(b"builtins.tuple", b"gone.Output") + leaf[5:-1] + b"]}]"
    other = edited(file, tmp_path / "other.pt2", leaf, wrapped)
    assert b"gone.Output" in other.read_bytes()
    assert run("summarize", other) == run("summarize", file)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batch"], "write each size as DIM=NUMBER"),
        (["batch=2.5"], "write each size as DIM=NUMBER"),
        (["batch=2", "batch=3"], "batch is given twice"),
        (["seq=2"], "its dims are batch"),
        (["batch=65"], "between 1 and 64"),
    ],
)
def test_bad_sizes(file, words, message):
    code, output = run("summarize", file, *words)
    assert code == 2 and message in output


def test_bad_files(program, file, tmp_path):
    (contract := tmp_path / "contract.json").write_text(
        ek.InputContract.from_program(program).to_json()
    )
    custom = edited(file, tmp_path / "custom.pt2", b"aten.linear", b"mine.linear")
    for path, message in [(contract, "it has no graph"), (custom, "If it has custom ops")]:
        code, output = run("summarize", path)
        assert code == 2 and message in output


def test_weights_without_data_are_not_taken_as_tied(tmp_path):
    with torch.device("meta"):
        program = torch.export.export(nn.Linear(4, 4), (torch.ones(4),))
    torch.export.save(program, path := tmp_path / "meta.pt2")
    assert json.loads(run("summarize", path, "--json")[1])["weight_bytes"] == 4 * (16 + 4)
