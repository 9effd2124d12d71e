"""What `embed` reads from the source of an AOTInductor package."""

import zipfile

import pytest
import torch
from torch.export import Dim

import exportkit as ek
from tests.contract.support import exported
from tests.contract.test_files import zipped


@pytest.mark.slow
def test_a_package_with_a_long_structure_and_no_lower_bounds(tmp_path):
    x, cache, path = torch.ones(2, 3), [None] * 400, tmp_path / "m.pt2"
    program = exported(lambda self, x, cache: x + 1, x, cache, shapes=[{1: Dim("n")}, cache])
    with torch._inductor.config.patch({"aot_inductor.check_lowerbound": False}):
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    contract = ek.InputContract.from_program(program)
    contract.embed(path)
    assert ek.load(path)(torch.ones(2, 5), cache).sum() == 20

    with zipfile.ZipFile(path) as archive:
        members = {x: archive.read(x).replace(b"children_spec", b"?") for x in archive.namelist()}
    path.write_bytes(zipped(members))
    with pytest.raises(ek.FormatError, match="source is damaged"):
        contract.embed(path)
