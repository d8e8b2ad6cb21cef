"""A long sweep runs only when its inputs have changed since it last passed."""

from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from probekit.core.cache import cache_key

ROOT = Path(__file__).parents[2]


@contextmanager
def unless_passed(record, patterns, libraries):
    """`record` is a file to commit. It holds a digest of the files that match `patterns`, and of these versions."""
    matches = [sorted(ROOT.glob(pattern)) for pattern in patterns]
    assert all(matches), "a pattern matches no file"
    files = [path.read_bytes() for paths in matches for path in paths]
    key = cache_key(files=files, libraries=[version(name) for name in libraries])
    if record.exists() and record.read_text().strip() == key:
        pytest.skip(f"it has passed with these inputs; delete {record.name} to run it again")
    yield
    record.write_text(f"{key}\n")
