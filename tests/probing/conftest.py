import pytest

from probekit.probes.baselines.words import VIEWS


@pytest.fixture(scope="module")
def quick_text():
    """One penalty for each text baseline. They take much of a small study's time, and planted texts are noise."""
    with pytest.MonkeyPatch.context() as patch:
        for view in VIEWS:
            patch.setitem(VIEWS, view, (3.0,))
        yield
