"""The samples that lm-eval writes with --log_samples."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from probekit.data.adapters.base import ReadSettings
from probekit.data.adapters.logs import LIKELIHOODS, LogAdapter, chat_cells, label_of
from probekit.data.columns import QUESTION, Columns, take_question
from probekit.data.context import is_usual_context
from probekit.data.records import Record, follow
from probekit.data.text import read_text


class LmEval(LogAdapter):
    tool = "lm-eval"

    def __init__(self, settings: ReadSettings) -> None:
        super().__init__(settings)
        self._filters: dict[Path | None, str] = {}  # the first of each file
        self._summary = cache(_read_summary)

    @staticmethod
    def skips(path: Path) -> bool:
        return bool(re.fullmatch(r"results_\d{4}-.*\.json", path.name))  # lighteval's have such names too

    def matches(self, record: Record) -> bool:
        return isinstance(record.cells.get("doc"), dict) and {"resps", "arguments"} <= record.cells.keys()

    def convert(self, record: Record) -> Iterable[Record]:
        name = str(record.cells.get("filter"))
        first = self._filters.setdefault(record.path, name)
        if name == first:
            return super().convert(record)
        self.settings.notices.warn_once(record, f"each response is there once for each filter. Only {first!r} is read.")
        return []

    def problem(self, record: Record) -> Record:
        cells, doc = record.cells, Columns(replace(record, cells=record.cells["doc"]))
        sent, generates = _request(record)
        if isinstance(doc.peek(*QUESTION), str):
            origin, question = f"doc.{doc.find(*QUESTION)}", take_question(doc, None)
            context = {name: cell for name, cell in doc.rest.items() if is_usual_context(name)}
        else:
            origin, question, context = "arguments", sent["prompt" if "prompt" in sent else "sent_message"], {}
        target, choices = cells["target"], _listed_choices(doc)
        if str(target).isdigit() and int(target) < len(choices) and not (generates and str(target) in choices):
            target = ascii_uppercase[int(target)]
        elif str(target) == "0" and not re.search(r"\b0\b", json.dumps(list(cells["doc"].values()))):
            target = None  # as IFEval has, whose replies are checked by a program
        problem = {"question": question, "answer": {"target": target}, "doc_id": cells.get("doc_id")} | context
        letter = re.fullmatch(r"\(?([A-Z])\)?", str(target).strip())
        if letter and letter[1] in ascii_uppercase[: len(choices)]:
            problem["choices"] = choices
        origins = {"question": origin, "answer": "target", "response": "resps", "correct": _metric(record)}
        return replace(record, cells=problem, origins=origins)

    def samples(self, record: Record) -> Iterable[dict[str, Any]]:
        sent, generates = _request(record)
        if not generates:
            raise record.error(LIKELIHOODS)
        responses, summary = record.cells["resps"][0], self._summary(record.path)
        label = label_of(record.cells.get(_metric(record))) if len(responses) == 1 else None  # or it is of a vote
        shared = sent | {"correct": label}
        add_bos = _adds_bos(summary)
        if "prompt" in sent and add_bos is not None:
            shared["add_bos_token"] = add_bos
        if _model_arguments(summary).get("think_end_token"):
            shared["thinking_removed"] = True
            self.settings.notices.warn_once(
                record, "lm-eval removed the thinking (think_end_token), so these traces cannot be replayed."
            )
        return [shared | {"response": response} for response in responses]


def _request(record: Record) -> tuple[dict[str, Any], bool]:
    """The cells of the prompt, which for an API is a chat; and whether the task generates text."""
    arguments = record.cells["arguments"]
    prompt, settings = list(arguments["gen_args_0"].values() if isinstance(arguments, dict) else arguments[0])[:2]
    sent = {"prompt": prompt} if isinstance(prompt, str) else chat_cells(record, json.loads(prompt[0]))
    return sent, isinstance(settings, dict)


def _metric(record: Record) -> str:
    return next(iter(record.cells.get("metrics") or ()), "exact_match")


def _listed_choices(doc: Columns) -> list[str]:
    """A task's document need not be a problem of ours, so its `choices` may be anything."""
    value = doc.peek("choices", "options")
    value = value.get("text") if isinstance(value, dict) else value
    return value if isinstance(value, list) and len(value) <= 26 and set(map(type, value)) == {str} else []


def _read_summary(samples: Path | None) -> dict[str, Any]:
    """It is written at the same moment, and holds the model's arguments."""
    if samples is None:
        return {}
    date = samples.name.rpartition("_")[2].partition(".jsonl")[0]
    summary = samples.with_name(f"results_{date}.json")
    return json.loads(read_text(summary)) if summary.is_file() else {}


def _model_arguments(summary: dict[str, Any]) -> dict[str, Any]:
    arguments = follow(summary, "config.model_args") or {}
    return arguments if isinstance(arguments, dict) else dict(re.findall(r"(\w+)=([^,]*)", arguments))


def _adds_bos(summary: dict[str, Any]) -> bool | None:
    """None where lm-eval leaves it to the tokenizer: its hf and vllm models do, from version 0.4.9.2."""
    arguments = _model_arguments(summary)
    told = str(arguments.get("add_bos_token")).lower()
    if told in ("true", "false"):
        return told == "true"
    kind, version = str(follow(summary, "config.model")), re.findall(r"\d+", str(summary.get("lm_eval_version")))
    if "completions" in kind:
        return False
    is_off = kind == "sglang" or [0] < list(map(int, version)) < [0, 4, 9, 2]
    return "gemma" in str(arguments.get("pretrained")).lower() if is_off else None
