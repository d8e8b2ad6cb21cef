import pytest


@pytest.fixture
def no_pictures(monkeypatch):
    """Figures are built but saved empty, since laying them out takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
