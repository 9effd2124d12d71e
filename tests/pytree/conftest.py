import pytest
from torch._export.serde.serialize import log


@pytest.fixture
def weights_only(monkeypatch):
    """Fail when torch logs that it fell back to unrestricted unpickling."""

    def fail(record):
        assert "weights_only=False" not in str(record.msg), record.exc_info
        return True

    monkeypatch.setattr(log, "filters", [fail])
