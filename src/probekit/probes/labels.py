"""What a study predicts in place of correctness: a user's file of labels, or a column of the traces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PASS_RATE
from probekit.data.labels import LabelColumn, interpret_labels, read_labels
from probekit.data.memory import MemoryTable
from probekit.data.problems import Problem
from probekit.data.records import fold
from probekit.data.traces import LONGEST_LABEL, Trace, label_columns
from probekit.probes.options import LOGISTIC, StudyOptions
from probekit.store.reader import Store

STORED_TRACE = "stored_trace"  # the key of a trace's own cell, since two stores may share an id
_DEFAULT_COLUMN = "label"
_OF_EVERY_STORE = ("correct", "cut_off", "prompt_tokens", "response_tokens")
_OF_EVERY_RUN = (*_OF_EVERY_STORE, PASS_RATE, "answer", "extracted_answer", "finish_reason", "sample")


def stored_trace(store: Any, trace: Any) -> Any:
    """From a store's name and a trace's id, or from columns of them."""
    return store + "/" + trace


def user_labels(options: StudyOptions, stores: Mapping[str, Store]) -> LabelColumn | None:
    """A plain list of labels is in the order of the stores' traces. Ungraded traces are probed for their `label`."""
    labels, column = options.labels, options.label_column or _DEFAULT_COLUMN
    if isinstance(labels, MemoryTable) and not any(isinstance(row, Mapping) for row in labels.rows):
        ids = [stored_trace(name, trace) for name, store in stores.items() for trace in store.traces["id"]]
        if len(ids) != len(labels.rows):
            raise ProbekitError(
                f"A plain list needs one label for each stored trace, and this has {len(labels.rows)} for {len(ids)}. "
                "Give a DataFrame with the columns id and label."
            )
        rows = [{"id": trace, column: each} for trace, each in zip(ids, labels.rows, strict=True)]
        return replace(read_labels(MemoryTable("labels", rows), column, options.positive), key=STORED_TRACE)
    if labels:
        return read_labels(labels, column, options.positive)
    graded = any(store.traces[["correct", "grade_reason"]].notna().any(axis=None) for store in stores.values())
    asked = options.label_column or options.positive
    if graded and not asked:
        return None
    cells = {stored_trace(name, i): cell for name, store in stores.items() for i, cell in _cells(store, column).items()}
    texts = {key: str(cell) for key, cell in cells.items() if str(cell).strip()}
    if texts:
        return interpret_labels(texts, STORED_TRACE, column, options.positive)
    if asked:
        raise _no_column(column, [*(name for store in stores.values() for name in _names(store)), PASS_RATE])
    return None


def require_fitting_options(options: StudyOptions, labels: LabelColumn | None) -> None:
    if labels and options.cut_off == "wrong":
        raise ProbekitError("With your own labels, a trace that was cut off keeps its own label. Drop --cut-off.")
    two_classes = options.method != LOGISTIC or options.classifier is not None or options.select != "auto"
    if labels and labels.kind != "binary" and two_classes:
        raise ProbekitError(
            f"--method, --select and a classifier tell two classes apart, and {labels.column} has more. "
            "Name the positive ones with --positive, or leave that option out."
        )


def check_before_sampling(options: StudyOptions, problems: Sequence[Problem]) -> None:
    """Whatever can be known of the labels from the problems alone."""
    column, labels = options.label_column or _DEFAULT_COLUMN, None
    if options.labels:
        labels = user_labels(options, {})
    elif options.label_column or options.positive:
        cells = [label_columns(Trace("", "", "", "", extra=problem.extra)) for problem in problems]
        names = list(dict.fromkeys(name for own in cells for name, cell in own.items() if cell is not None))
        if name := find_column(column, names):
            texts = {str(place): str(own[name]) for place, own in enumerate(cells) if own.get(name) is not None}
            labels = interpret_labels(texts, STORED_TRACE, column, options.positive)
        elif not find_column(column, _OF_EVERY_RUN):
            raise _no_column(column, [*names, *_OF_EVERY_RUN])
        elif fold(column) in map(fold, (PASS_RATE, "prompt_tokens", "response_tokens")) and not options.positive:
            labels = LabelColumn(column, "number", (), STORED_TRACE, {})
    require_fitting_options(options, labels)


def check_before_replay(options: StudyOptions, traces: Iterable[Trace]) -> None:
    """Likewise, for traces that come with their labels."""
    rows = [(each.correct is not None, Problem("", "", None, (), label_columns(each))) for each in traces]
    if not (options.labels or options.label_column or any(is_graded for is_graded, _ in rows)):
        options = replace(options, label_column=_DEFAULT_COLUMN)
    check_before_sampling(options, [problem for _, problem in rows])


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """A column that has the name of a trace's field is stored with a prefix."""
    listed = list(names)
    found = {fold(name): name for name in listed}
    return wanted if wanted in listed else found.get(fold(wanted)) or found.get(fold(f"source_{wanted}"))


def _no_column(wanted: str, names: Iterable[str]) -> ProbekitError:
    return ProbekitError(
        f"No trace has a value in {wanted!r}. Give --label-column one of: {', '.join(dict.fromkeys(names))}; or give "
        f"--labels. {PASS_RATE} needs graded traces. A store keeps numbers, and texts of up to {LONGEST_LABEL} "
        "characters; to add a column to one, run `probekit extract` again."
    )


def _names(store: Store) -> list[str]:
    return list(dict.fromkeys([*(name for cells in store.columns.values() for name in cells), *_OF_EVERY_STORE]))


def _cells(store: Store, wanted: str) -> dict[str, object]:
    """By trace. In a pass rate, a response that was cut off is a failure."""
    traces = store.traces.set_index("id")
    name = find_column(wanted, _names(store))
    if name is None and fold(wanted) == fold(PASS_RATE):
        passed = traces["correct"].mask(traces["cut_off"].astype(bool), False).astype("Float64")
        return passed.groupby(traces["problem_id"]).transform("mean").dropna().to_dict()
    if name in _OF_EVERY_STORE:
        return traces[name].dropna().to_dict()
    return {i: cells[name] for i, cells in store.columns.items() if name in cells and i in traces.index}
