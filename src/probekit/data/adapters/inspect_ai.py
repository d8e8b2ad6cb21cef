"""The logs of inspect, as .eval or as .json."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError, missing_extra
from probekit.data.adapters.logs import LogAdapter, chat_cells, label_of
from probekit.data.chats import response_cells
from probekit.data.columns import is_chat
from probekit.data.records import Record

_LABELS = {"C": True, "I": False, "N": False}
_ORIGINS = {"question": "input", "answer": "target", "response": "output.choices", "correct": "scores"}


class Inspect(LogAdapter):
    tool = "inspect"
    suffix = ".eval"

    @staticmethod
    def read_file(path: Path) -> Iterator[Record]:
        try:
            from inspect_ai.log import read_eval_log_samples
        except ImportError:
            raise missing_extra(f"Reading {path}", "inspect") from None
        try:
            samples = read_eval_log_samples(str(path.absolute()), all_samples_required=False, exclude_fields={"events"})
            for number, sample in enumerate(samples, 1):
                yield Record(f"{path}, sample {number}", sample.model_dump(mode="json", exclude_none=True))
        except Exception as error:  # the library has no common class for its faults
            raise ProbekitError(f"{path} is not a whole log of inspect's ({error}). Copy it again.") from None

    @staticmethod
    def skips(path: Path) -> bool:
        return path.name in ("logs.json", "listing.json", "eval-set.json")

    @staticmethod
    def records_in(document: dict[str, Any]) -> list[Any] | None:
        is_a_log = isinstance(document.get("eval"), dict) and "status" in document
        return document.get("samples") or [] if is_a_log else None

    def matches(self, record: Record) -> bool:
        return {"epoch", "input", "target"} <= record.cells.keys() and isinstance(record.cells.get("output"), dict)

    def problem(self, record: Record) -> Record:
        cells = _with_attachments(record.cells, record.cells.get("attachments"))
        given, target, choices = cells["input"], cells["target"], cells.get("choices")
        problem = chat_cells(record, given, "question") if is_chat(given) else {"question": given}
        problem["answer"] = target if choices else {"target": target}  # of several targets, any one is right
        problem |= {"sample_id": cells.get("id")} | ({"choices": choices} if choices else {})
        return replace(record, cells=problem, origins=_ORIGINS)

    def samples(self, record: Record) -> Iterable[dict[str, Any]]:
        cells = _with_attachments(record.cells, record.cells.get("attachments"))
        messages = cells.get("messages") or []
        if any(turn["role"] == "tool" or turn.get("tool_calls") for turn in messages):
            raise record.error(
                "the model called tools, whose definitions are not in the sample. Give a log of a task without tools, "
                "or save each chat as a row with `messages` and `tools`."
            )
        if cells.get("error"):
            return
        turns = messages[: max((i + 1 for i, turn in enumerate(messages) if turn["role"] == "user"), default=0)]
        shared = (chat_cells(record, turns) if turns else {}) | {"epoch": cells["epoch"]}
        for index, choice in enumerate(cells["output"].get("choices") or ()):
            sample = response_cells(record, choice["message"]) | {"finish_reason": choice.get("stop_reason")}
            yield shared | sample | ({} if index else _label_cells(cells.get("scores")))


def _label_cells(scores: Any) -> dict[str, Any]:
    scorer = next(iter(scores or ()), "")
    value = scores[scorer].get("value") if scorer else None
    label = {"correct": _LABELS.get(value) if isinstance(value, str) else label_of(value)}
    return label | ({"labelled_by": f"inspect's {scorer}"} if scorer.startswith("model_graded") else {})


def _with_attachments(value: Any, attachments: dict[str, str] | None) -> Any:
    if not attachments:
        return value
    if isinstance(value, dict):
        return {name: _with_attachments(each, attachments) for name, each in value.items() if name != "events"}
    if isinstance(value, list):
        return [_with_attachments(each, attachments) for each in value]
    is_link = isinstance(value, str) and value.startswith("attachment://")
    return attachments.get(value.removeprefix("attachment://"), value) if is_link else value
