"""What lm-eval, inspect, lighteval and verl write, as rows with plain columns."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.chats import chat_parts
from probekit.data.choices import listed_choices
from probekit.data.columns import QUESTION, Columns, is_chat, take_question
from probekit.data.rows import Row, follow
from probekit.data.tables import read_text
from probekit.data.thinking import find_thinking

_INSPECT_LABELS = {"C": True, "I": False, "N": False}
_LIKELIHOODS = (
    "this task ranks its choices by likelihood, so the log holds no generated text. Run a task that generates, "
    "or give this file to `probekit generate` as a set."
)
# What a chat template leaves once its special tokens are stripped.
_STRIPPED_CHAT = re.compile(
    r"(?:system\n+(?P<system>.*?)\n?)?user\n+(?P<user>.*?)\n?assistant\n+(?P<lead><\w+>\s*)?", re.S
)


@dataclass
class _Record:
    """One of a tool's records. `problem` is all that a set takes from it."""

    problem: dict[str, Any]
    samples: list[dict[str, Any]]
    origins: dict[str, str]
    warnings: list[str] = field(default_factory=list)
    refusal: str = ""  # why it gives no traces


class Logs:
    """Reads the rows of one pass over some files."""

    def __init__(self, as_problems: bool) -> None:
        self._as_problems = as_problems
        self._filters: dict[Path | None, str] = {}

    def rows(self, row: Row) -> Iterator[Row] | None:
        """None if no tool wrote this row. A row without cells stands for one that is left out."""
        cells = row.cells
        if isinstance(cells.get("doc"), dict) and {"resps", "arguments"} <= cells.keys():
            if (kept := self._filters.setdefault(row.path, str(cells.get("filter")))) != str(cells.get("filter")):
                return _left_out(row, f"each response is there once for each filter. Only {kept!r} is read.")
            read = _lm_eval
        elif isinstance(cells.get("doc"), dict) and isinstance(cells.get("model_response"), dict):
            read = _lighteval
        elif {"epoch", "input", "target"} <= cells.keys() and isinstance(cells.get("output"), dict):
            read = _inspect
        elif {"input", "output", "gts", "score"} <= cells.keys():
            read = _verl
        else:
            return None
        try:
            return self._plain(row, read(row))
        except ProbekitError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise row.error(
                f"this looks like a record of {read.__name__[1:].replace('_', '-')}'s, but a part is missing or has "
                f"another form ({error!r:.60}). Give the file as the tool wrote it."
            ) from None

    def _plain(self, row: Row, record: _Record) -> Iterator[Row]:
        row = replace(row, origins=record.origins, semicolons=False)
        if self._as_problems:
            return iter([replace(row, cells=record.problem)])
        if record.refusal:
            raise row.error(record.refusal)
        if not record.samples:
            return _left_out(row, "samples that failed, or have no output, are left out.")
        warnings = tuple(record.warnings)
        return (replace(row, cells=record.problem | sample, warnings=warnings) for sample in record.samples)


def _left_out(row: Row, why: str) -> Iterator[Row]:
    return iter([replace(row, cells={}, warnings=(why,))])


def _label(score: Any) -> bool | None:
    return bool(score) if isinstance(score, int | float) and score in (0, 1) else None


def _lm_eval(row: Row) -> _Record:
    cells, doc = row.cells, Columns(replace(row, cells=row.cells["doc"]))
    arguments = cells["arguments"]
    prompt, settings = list(arguments["gen_args_0"].values() if isinstance(arguments, dict) else arguments[0])[:2]
    asked: dict[str, Any] = {"prompt": prompt}
    if not isinstance(prompt, str):  # a chat, for an API
        asked = _as_sent(row, json.loads(prompt[0]))
    name = doc.find(*QUESTION)
    named = isinstance(doc.peek(*QUESTION), str)
    question = take_question(doc, None) if named else asked.get("sent_message", prompt)
    target, choices = cells["target"], listed_choices(doc)
    is_likelihood = not isinstance(settings, dict)
    if str(target).isdigit() and int(target) < len(choices) and (is_likelihood or str(target) not in choices):
        target = ascii_uppercase[int(target)]
    elif str(target) == "0" and not re.search(r"\b0\b", json.dumps(list(cells["doc"].values()))):
        target = None  # as IFEval has, whose replies are checked by a program
    problem = {"question": question, "answer": target, "doc_id": cells.get("doc_id")}
    origins = {"question": f"doc.{name}" if named else "arguments", "answer": "target", "response": "resps"}
    if (letter := re.fullmatch(r"\(?([A-Z])\)?", str(target).strip())) and letter[1] in ascii_uppercase[: len(choices)]:
        problem["choices"] = choices
    if is_likelihood:
        return _Record(problem, [], origins, refusal=_LIKELIHOODS)
    responses, metric = cells["resps"][0], next(iter(cells.get("metrics") or ()), "exact_match")
    shared = asked | {"correct": _label(cells.get(metric)) if len(responses) == 1 else None}  # or it is of a vote
    record = _Record(problem, [], origins | {"correct": metric})
    if row.path and _strips_thinking(row.path):
        shared["thinking_removed"] = True
        record.warnings.append("lm-eval removed the thinking (think_end_token), so these traces cannot be replayed.")
    record.samples = [shared | {"response": response} for response in responses]
    return record


@lru_cache(1)
def _strips_thinking(samples: Path) -> bool:
    """The summary that lm-eval wrote at the same moment holds the model's arguments."""
    date = samples.name.rpartition("_")[2].partition(".jsonl")[0]
    summary = samples.with_name(f"results_{date}.json")
    arguments = json.loads(read_text(summary))["config"]["model_args"] if summary.is_file() else ""
    return bool(arguments.get("think_end_token") if isinstance(arguments, dict) else "think_end_token" in arguments)


def _as_sent(row: Row, chat: list[Any]) -> dict[str, Any]:
    parts = chat_parts(row, chat, "the chat")
    return {"sent_message": parts["question"]} | {name: parts[name] for name in ("system", "history") if name in parts}


def _inspect(row: Row) -> _Record:
    cells = _with_attachments(row.cells, row.cells.get("attachments") or {})
    given, messages = cells["input"], cells.get("messages") or []
    question = chat_parts(row, given, "input")["question"] if is_chat(given) else given
    problem = {"question": question, "answer": cells["target"], "sample_id": cells.get("id")}
    origins = {"question": "input", "answer": "target", "response": "output.choices", "correct": "scores"}
    record = _Record(problem | ({"choices": cells["choices"]} if cells.get("choices") else {}), [], origins)
    if any(turn["role"] == "tool" for turn in messages):
        record.refusal = "the model called tools, which probekit cannot replay. Give a log of a task without tools."
    if cells.get("error") or record.refusal:
        return record
    turns = messages[: max((i + 1 for i, turn in enumerate(messages) if turn["role"] == "user"), default=0)]
    shared = (_as_sent(row, turns) if turns else {}) | {"epoch": cells["epoch"]}
    scorer = next(iter(cells.get("scores") or ()), "")
    value = cells["scores"][scorer].get("value") if scorer else None
    label: dict[str, Any] = {"correct": _INSPECT_LABELS.get(value) if isinstance(value, str) else _label(value)}
    if scorer.startswith("model_graded"):
        label["labelled_by"] = f"inspect's {scorer}"
    for index, choice in enumerate(cells["output"].get("choices") or ()):
        reply = chat_parts(row, [{"role": "user", "content": question}, choice["message"]], "output")
        sample = {"response": reply["reply"], "reasoning": reply.get("reasoning")}
        record.samples.append(shared | sample | {"finish_reason": choice.get("stop_reason")} | ({} if index else label))
    return record


def _with_attachments(value: Any, attachments: dict[str, str]) -> Any:
    if not attachments:
        return value
    if isinstance(value, dict):
        return {name: _with_attachments(each, attachments) for name, each in value.items() if name != "events"}
    if isinstance(value, list):
        return [_with_attachments(each, attachments) for each in value]
    is_link = isinstance(value, str) and value.startswith("attachment://")
    return attachments.get(value.removeprefix("attachment://"), value) if is_link else value


def _lighteval(row: Row) -> _Record:
    doc, output = row.cells["doc"], row.cells["model_response"]
    golds = [doc["choices"][index] for index in _listed(doc["gold_index"])] if doc.get("choices") else []
    golds = [str(each).strip() for gold in golds for each in _listed(gold)]
    problem = {"question": doc["query"], "answer": golds if golds[1:] else next(iter(golds), None)}
    origins = {"question": "doc.query", "answer": "doc.choices", "response": "model_response.text"}
    record = _Record(problem | {"doc_id": doc.get("id")}, [], origins | {"correct": "metric"})
    if not (texts := output.get("text")) and output.get("logprobs"):
        record.refusal = _LIKELIHOODS
    sent = output.get("input")
    shared: dict[str, Any] = {"prompt": sent if isinstance(sent, str) else None}
    shared |= _as_sent(row, sent) if is_chat(sent) else {}
    shared["prompt_token_ids"] = (output.get("input_tokens") or [])[output.get("padded_tokens_count") or 0 :] or None
    scores = list((row.cells.get("metric") or {}).values())
    for index, text in enumerate(texts or ()):
        sample = {"response": text, "correct": _label(scores[0]) if scores and len(texts) == 1 else None}
        ids, reasoning = (follow(output, f"{name}.{index}") for name in ("output_tokens", "reasonings"))
        record.samples.append(shared | sample | {"response_token_ids": ids or None, "reasoning": reasoning})
    return record


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _verl(row: Row) -> _Record:
    cells = dict(row.cells)
    text, response, score = cells.pop("input"), cells.pop("output"), cells.pop("score")
    chat = _STRIPPED_CHAT.fullmatch(text)
    problem = {"question": chat["user"] if chat else text, "answer": cells.pop("gts")}
    # A reward between the two ends, such as 0.1 for the right format, is no label.
    label = _label(cells["acc"]) if "acc" in cells else _label(0 if score == -1 else score)
    sample = cells | {"response": response, "correct": label, "reward": score}
    origins = {
        "question": "input",
        "answer": "gts",
        "response": "output",
        "correct": "acc" if "acc" in cells else "score",
    }
    record = _Record(problem, [sample], origins)
    if chat:
        sample |= {"sent_message": chat["user"], "system": chat["system"]}
        if (thinking := find_thinking(chat["lead"] or "", response)) and not thinking.closed:
            sample["finish_reason"] = "length"
    else:
        record.warnings.append(
            "verl strips special tokens, and `input` is in no known chat's form. It is taken as the user's message, "
            "so a replay's prompt may differ from the model's."
        )
    return record
