import pytest

from released.commands import EXPECTED, unpack


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working folder, with all that the commands read and should write. Results hold relative paths."""
    monkeypatch.chdir(unpack(tmp_path / "work", EXPECTED))
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    return tmp_path / "work"
