"""From cells to wrong steps and spans."""

from collections import Counter
from pathlib import Path

import pytest
from support.labelled import DATA

from probekit import ProbekitError
from probekit.data.parts import listed_step_ends, part_facts
from probekit.data.quotes import find_quote
from probekit.data.trace_files import read_traces
from probekit.data.traces import label_columns
from probekit.probes.options import StudyOptions
from probekit.probes.parts.labels import SpanLabels, StepLabels, cells_of

KEY = ("set", "id")


def read(kind, cell, column="label", **options):
    unit = "step" if kind is StepLabels else "token"
    return kind(StudyOptions(unit=unit, label_column=column, **options), {KEY: {column: cell}})


@pytest.mark.parametrize(
    ("cell", "listed", "expected"),
    [
        *(
            (-1, 3, -1),
            (None, 3, -1),
            (0, 3, 0),
            ("2", None, 2),
            (2.0, 3, 2),
            (3, 3, "mismatched"),
            (1, 4, "mismatched"),
        ),
        *(([True, False, True], None, 1), ("[1, 1, 0]", 3, 2), ([1, -1, None], 3, 1), (["+", "+", "+"], 3, -1)),
        *(([1, 0], 3, 1), ([1, 0], None, "mismatched"), ([1, 1], 3, "mismatched"), ([1, 1, 0, 0], 3, "mismatched")),
        ([None, 0, 1], 3, "unlabelled"),
    ],
)
def test_the_first_wrong_of_three_steps(cell, listed, expected):
    assert read(StepLabels, cell).first_wrong(KEY, 3, {"steps": listed} if listed else {}) == expected


def test_a_number_does_not_say_whether_it_counts_thinking_that_was_kept_apart():
    apart, listed = {"start": 20}, {"start": 20, "steps": 3}
    cases = [(1, apart), (-1, apart), ([1, 0, 0], apart), (1, listed)]
    assert [read(StepLabels, cell).first_wrong(KEY, 3, facts) for cell, facts in cases] == ["mismatched", -1, 1, 1]


@pytest.mark.parametrize(
    ("column", "cell"), [("is_error", [0, 1, 0]), ("rating", [0, 1, -1]), ("label", ["a", "1", "b"])]
)
def test_a_list_that_may_be_read_either_way_needs_its_wrong_value_named(column, cell):
    with pytest.raises(ProbekitError, match="Name the values that mark a wrong step"):
        read(StepLabels, cell, column)
    assert read(StepLabels, cell, column, positive=("1",)).first_wrong(KEY, 3, {}) == 1


@pytest.mark.parametrize(
    ("kind", "cell"),
    [(StepLabels, True), (StepLabels, 0.5), (StepLabels, -2), (SpanLabels, "yes"), (SpanLabels, [0, 1])],
)
def test_a_cell_of_another_kind_is_refused(kind, cell):
    with pytest.raises(ProbekitError, match="a label is a list"):
        read(kind, cell)


@pytest.mark.parametrize(
    ("quote", "how", "found"),
    [
        (" is in Spain ", "exact", ["is in Spain"]),
        ("Paris", "repeated", ["Paris", "Paris"]),
        ("No", "exact", ["No"]),
        ("“paris is  in spain.”", "loose", ["Paris is in Spain"]),
        ("Paris is in\n\nNo, really", "by_line", ["Paris is in", "No, really"]),
        ("Paris is in\nincomplete", "absent", []),
        ("OTE", "absent", []),
    ],
)
def test_quotes_are_found_as_far_as_is_sure(quote, how, found):
    text = "Note: Paris is in Spain.\nParis is big.\nNo, really."
    spans, way = find_quote(quote, text)
    assert (way, [text[a:b] for a, b in spans]) == (how, found)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ([[0, 4]], [(5, 8)]),
        ([{"start": 4, "end": 7}], [(9, 12)]),
        (["one"], [(5, 8)]),
        ([[4, 8]], "mismatched"),
        (["ten"], "unquoted"),
        (None, "unlabelled"),
    ],
)
def test_spans_count_from_the_response_and_not_from_its_thinking(cell, expected):
    assert read(SpanLabels, cell).spans(KEY, "one. one two", {"start": 5}) == expected


def public(name, kind):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not among the public data")
    traces = list(read_traces(Path(DATA / name)))
    facts = {("set", each.id): part_facts(each, each.response) or {} for each in traces}
    cells = {key: cells_of(label_columns(each), facts[key]) for key, each in zip(facts, traces, strict=True)}
    return kind(StudyOptions(unit="step"), cells), zip(traces, facts.items(), strict=True)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("processbench/gsm8k.json", (207, 193)), ("bigbench_mistake/multistep_arithmetic.jsonl", (238, 62))],
)
def test_public_sets_of_steps_are_read_as_they_are(name, counts):
    labels, traces = public(name, StepLabels)
    found = Counter(
        labels.first_wrong(key, len(listed_step_ends(t, t.response)), facts) >= 0 for t, (key, facts) in traces
    )
    assert (found[True], found[False]) == counts


def test_halueval_is_read_as_it_is():
    labels, traces = public("halueval/general.jsonl", SpanLabels)
    found = [labels.spans(key, trace.response, facts) for trace, (key, facts) in traces]
    assert Counter(each if isinstance(each, str) else bool(each) for each in found) == {
        False: 2059,
        True: 396,
        "unquoted": 45,
    }
    assert labels.quotes == {"exact": 465, "repeated": 3, "loose": 5, "by_line": 10, "absent": 46}
