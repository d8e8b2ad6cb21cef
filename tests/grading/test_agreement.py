"""The rules against public labels, and on the shared files that are easy to misread."""

from collections import Counter

import pytest
from support.labelled import DATA, SETS

from probekit.data.grading.rules import RuleGrader
from probekit.data.trace_files import read_traces

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")


def outcomes(traces):
    """The count of each pair of our label and the known one."""
    return Counter(
        (verdict.correct, each.correct) for each, verdict in zip(traces, RuleGrader().verdicts(traces), strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SETS if name != "natural_questions"])
def test_agrees_with_public_labels(name):
    traces = list(SETS[name]())
    counts = outcomes(traces)
    assert len(traces) >= 392
    assert counts[True, False] + counts[False, True] <= 0.005 * len(traces)
    assert counts[None, True] + counts[None, False] <= 0.05 * len(traces)


@pytest.mark.heavy
def test_agrees_with_the_annotators_of_natural_questions():
    """They accept answers that no list holds, and refuse some that are listed, so the goal is out of reach."""
    traces = list(SETS["natural_questions"]())
    counts = outcomes(traces)
    assert len(traces) == 727
    assert counts[True, True] >= 230 and counts[True, False] <= 12 and counts[False, True] <= 95
    assert counts[None, True] + counts[None, False] <= 0.16 * 727
    assert all(
        each.correct for each in RuleGrader().verdicts([each for each in traces if each.response in each.accepted])
    )


CASES = {
    **{18: "FFFFFFFTTF", 19: "TTTTTTFF", 20: "TTTTFF", 21: "TTTTTFFFF", 22: "TTTTTTFF", 23: "TTFF"},
    **{24: "TTTTFF", 25: "TTTTFF", 26: "TTTTFFF", 30: "TFTFTFTF", 31: "TTFTFTF"},
}


@pytest.mark.parametrize("number", CASES)
def test_a_shared_case_gets_its_labels(number):
    (path,) = (DATA.parent / "cases").glob(f"{number}-*")
    verdicts = RuleGrader().verdicts(list(read_traces(path)))
    assert "".join(str(each.correct)[0] for each in verdicts) == CASES[number]
