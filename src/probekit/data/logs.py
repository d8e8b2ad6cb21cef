"""What lm-eval, inspect, lighteval, verl and HELM write, as rows with plain columns."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.adapters.verl import without_dated_header
from probekit.data.chats import chat_parts
from probekit.data.choices import listed_choices
from probekit.data.columns import QUESTION, Columns, is_chat, take_question
from probekit.data.context import is_usual_context
from probekit.data.records import Record, follow
from probekit.data.text import read_text
from probekit.data.thinking import find_thinking

_AROUND = ("system", "history", "tool_turns")  # the parts of a chat around its question
_INSPECT_LABELS = {"C": True, "I": False, "N": False}
_LIKELIHOODS = (
    "this task ranks its choices by likelihood, so the log holds no generated text. Run a task that generates, "
    "or give this file to `probekit generate` as a set."
)
# What a chat template leaves once its special tokens are stripped. Only some begin a line with each role.
_TURNS = r"user\n+(?P<user>.*?)\n?(?:assistant|model)\n+(?P<lead>(?:</?\w+>\s*)*)"
_STRIPPED_CHATS = [re.compile(rf"(?:system\n+(?P<system>.*?){gap})?{_TURNS}", re.S) for gap in ("\n", "")]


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

    def rows(self, row: Record) -> Iterator[Record] | None:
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
        elif isinstance(cells.get("instance"), dict) and isinstance(cells.get("request"), dict):
            read = _helm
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

    def _plain(self, row: Record, record: _Record) -> Iterator[Record]:
        row = replace(row, origins=record.origins, semicolons=False, from_log=True)
        if self._as_problems:
            return iter([replace(row, cells=record.problem)])
        if record.refusal:
            raise row.error(record.refusal)
        if not record.samples:
            return _left_out(row, "samples that failed, or have no output, are left out.")
        warnings = tuple(record.warnings)
        return (replace(row, cells=record.problem | sample, warnings=warnings) for sample in record.samples)


def _left_out(row: Record, why: str) -> Iterator[Record]:
    return iter([replace(row, cells={}, warnings=(why,))])


def _label(score: Any) -> bool | None:
    return bool(score) if isinstance(score, int | float) and score in (0, 1) else None


def _lm_eval(row: Record) -> _Record:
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
    problem = {"question": question, "answer": {"target": target}, "doc_id": cells.get("doc_id")}
    problem |= {name: cell for name, cell in doc.rest.items() if is_usual_context(name) and named}
    origins = {"question": f"doc.{name}" if named else "arguments", "answer": "target", "response": "resps"}
    if (letter := re.fullmatch(r"\(?([A-Z])\)?", str(target).strip())) and letter[1] in ascii_uppercase[: len(choices)]:
        problem["choices"] = choices
    if is_likelihood:
        return _Record(problem, [], origins, refusal=_LIKELIHOODS)
    responses, metric = cells["resps"][0], next(iter(cells.get("metrics") or ()), "exact_match")
    shared = asked | {"correct": _label(cells.get(metric)) if len(responses) == 1 else None}  # or it is of a vote
    record = _Record(problem, [], origins | {"correct": metric})
    summary = _lm_eval_summary(row.path) if row.path else {}
    if "prompt" in asked and (add_bos := _adds_bos(summary)) is not None:
        shared["add_bos_token"] = add_bos
    if _model_arguments(summary).get("think_end_token"):
        shared["thinking_removed"] = True
        record.warnings.append("lm-eval removed the thinking (think_end_token), so these traces cannot be replayed.")
    record.samples = [shared | {"response": response} for response in responses]
    return record


def _lm_eval_summary(samples: Path) -> dict[str, Any]:
    """It is written at the same moment, and holds the model's arguments."""
    date = samples.name.rpartition("_")[2].partition(".jsonl")[0]
    summary = samples.with_name(f"results_{date}.json")
    return _read_summary(summary, summary.stat().st_mtime_ns) if summary.is_file() else {}


@lru_cache(1)
def _read_summary(path: Path, _changed: int) -> dict[str, Any]:
    return json.loads(read_text(path))


def _model_arguments(summary: dict[str, Any]) -> dict[str, Any]:
    arguments = follow(summary, "config.model_args") or {}
    return arguments if isinstance(arguments, dict) else dict(re.findall(r"(\w+)=([^,]*)", arguments))


def _adds_bos(summary: dict[str, Any]) -> bool | None:
    """None where lm-eval leaves it to the tokenizer: its hf and vllm models do, from version 0.4.9.2."""
    arguments = _model_arguments(summary)
    if (told := str(arguments.get("add_bos_token")).lower()) in ("true", "false"):
        return told == "true"
    kind, version = str(follow(summary, "config.model")), re.findall(r"\d+", str(summary.get("lm_eval_version")))
    if "completions" in kind:
        return False
    is_off = kind == "sglang" or [0] < list(map(int, version)) < [0, 4, 9, 2]
    return "gemma" in str(arguments.get("pretrained")).lower() if is_off else None


def _as_sent(row: Record, chat: list[Any]) -> dict[str, Any]:
    parts = chat_parts(row, chat, "the chat")
    return {"sent_message": parts["question"]} | {name: parts[name] for name in _AROUND if name in parts}


def _inspect(row: Record) -> _Record:
    cells = _with_attachments(row.cells, row.cells.get("attachments") or {})
    given, messages = cells["input"], cells.get("messages") or []
    asked = _as_sent(row, given) if is_chat(given) else {"sent_message": given}
    question, target = asked.pop("sent_message"), cells["target"]
    answer = target if cells.get("choices") else {"target": target}  # of several targets, any one is right
    problem = asked | {"question": question, "answer": answer, "sample_id": cells.get("id")}
    origins = {"question": "input", "answer": "target", "response": "output.choices", "correct": "scores"}
    record = _Record(problem | ({"choices": cells["choices"]} if cells.get("choices") else {}), [], origins)
    if any(turn["role"] == "tool" or turn.get("tool_calls") for turn in messages):
        record.refusal = (
            "the model called tools, whose definitions are not in the sample. Give a log of a task without tools, or "
            "save each chat as a row with `messages` and `tools`."
        )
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


def _lighteval(row: Record) -> _Record:
    doc, output = row.cells["doc"], row.cells["model_response"]
    golds = [doc["choices"][index] for index in _listed(doc["gold_index"])] if doc.get("choices") else []
    golds = [str(each).strip() for gold in golds for each in _listed(gold)]
    problem = {"question": doc["query"], "answer": {"target": golds}}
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


def _verl(row: Record) -> _Record:
    cells = dict(row.cells)
    text, response, score = cells.pop("input"), cells.pop("output"), cells.pop("score")
    chat = next(filter(None, (pattern.fullmatch(text) for pattern in _STRIPPED_CHATS)), None)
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
    sample["stripped_prompt"] = text  # a replay puts the special tokens back, by the model's own template
    if chat:
        problem["system"], sample["sent_message"] = without_dated_header(chat["system"]), chat["user"]
        if (thinking := find_thinking(chat["lead"], response)) and not thinking.closed:
            sample["finish_reason"] = "length"
    return _Record(problem, [sample], origins)


def _helm(row: Record) -> _Record:
    cells = row.cells
    instance, request, references = cells["instance"], cells["request"], cells["instance"]["references"]
    given = instance["input"]
    if given.get("multimedia_content") or request.get("multimodal_prompt"):
        raise row.error("this run shows the model images or sound, and probekit reads text alone. Give a run of text.")
    asked = _as_sent(row, given["messages"]) if given.get("messages") else {"sent_message": given["text"]}
    question, texts = asked.pop("sent_message"), [each["output"].get("text", "") for each in references]
    labels = list(cells.get("output_mapping") or ascii_uppercase[: len(texts) * ("reference_index" in cells)])
    right = [index for index, each in enumerate(references) if "correct" in each["tags"]]
    accepted = [(labels or texts)[index] for index in right]  # HELM counts any one of them as right
    problem = asked | {"question": question, "answer": next(iter(accepted), None), "sample_id": instance.get("id")}
    if labels and "".join(labels).upper() == ascii_uppercase[: len(labels)]:
        problem["choices"], accepted = texts, [each.upper() for each in accepted]
    elif labels:
        listed = "".join(f"\n{label}. {text}" for label, text in zip(labels, texts, strict=True))
        problem["question"] = f"{question}\n{listed}"
    problem |= {"aliases": accepted[1:]} if accepted[1:] else {}
    origins = {"question": "instance.input", "answer": "instance.references", "response": "result.completions"}
    if "reference_index" in cells or request.get("echo_prompt"):
        return _Record(problem, [], origins, refusal=_LIKELIHOODS)
    record, result = _Record(problem, [], origins), cells.get("result") or {}
    for completion in result["completions"] if result.get("success") else ():
        text = completion["text"]
        if request.get("messages"):
            sent = _as_sent(row, request["messages"])
        else:  # HELM gives a chat model the prompt as a user's message. A reply to that begins with no space
            sent = {"prompt" if text.startswith(" ") else "sent_message": request["prompt"]}
        ending = (
            None if text.strip(" \n.") in labels else follow(completion, "finish_reason.reason")
        )  # a letter is whole
        sample = {"response": text, "reasoning": follow(completion, "thinking.text"), "finish_reason": ending}
        record.samples.append(sent | sample | {"train_trial_index": cells.get("train_trial_index")})
    return record
