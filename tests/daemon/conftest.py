import pytest

from optap.ingest import consumer
from optap.recording import pipeline as recording
from optap.transport import publisher


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the waits of what runs in the test's own process, and leaves a producer next to no memory."""
    monkeypatch.setattr(publisher, "CREDIT_BYTES", 20_000)
    monkeypatch.setattr(publisher, "_PING_INTERVAL_S", 0.1)
    monkeypatch.setattr(recording, "_SPOOL_AFTER_S", 0.2)
    monkeypatch.setattr(recording, "_SHED_AFTER_S", 0)
    monkeypatch.setattr(consumer, "COMMIT_INTERVAL_S", 0.05)
