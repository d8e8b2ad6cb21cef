import pytest

from released.commands import unpack


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working folder, with all that the released commands read and wrote. Results hold relative paths."""
    monkeypatch.chdir(unpack(tmp_path / "work"))
    return tmp_path / "work"
