import functools
import gc

import pytest
import torch
from torch._export import utils as export_utils

pytest.register_assert_rewrite("tests.support")

from tests.support.older import SKIPS, reason_to_skip  # noqa: E402
from tests.support.properties import register_profiles  # noqa: E402

register_profiles()

# The tests run in parallel processes, on tiny tensors.
torch.set_num_threads(1)

# Every decomposition first imports all C++ ops into `torch.ops`, which takes longer than
# decomposing a small program. Once is enough, as no test loads a library of C++ ops.
export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    with torch.enable_grad():
        yield
        assert torch.is_grad_enabled(), "the test left grad mode off"


class _SkippedFile(pytest.Module):
    """A file that may not even import."""

    def collect(self):
        pytest.skip(SKIPS[self.nodeid])


def pytest_pycollect_makemodule(module_path, parent):
    file = _SkippedFile.from_parent(parent, path=module_path)
    return file if file.nodeid in SKIPS else None


def pytest_itemcollected(item):
    if reason := reason_to_skip(item.nodeid):
        item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    # Otherwise every full collection walks all of torch and transformers.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
