"""What commands return."""

from pathlib import Path

import pytest

from probekit import ProbekitError
from probekit.core.results import read_results
from probekit.reporting.summary import Results

FROZEN = Path(__file__).parents[1] / "frozen"


def frozen(name):
    return Results(read_results(FROZEN / f"{name}-v1"), FROZEN / f"{name}-v1")


def test_results_stand_for_their_folder():
    assert Path(frozen("solve")) == FROZEN / "solve-v1"
    with pytest.raises(ProbekitError, match="no folder"):
        Path(Results(frozen("solve")))
