import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support")

# The tests run in parallel processes, on tiny tensors.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    with torch.enable_grad():
        yield
        assert torch.is_grad_enabled(), "the test left grad mode off"


def pytest_collection_finish():
    # Otherwise every full collection walks all of torch and transformers.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
