"""The scenario_state.json of a HELM run."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from probekit.data.adapters.logs import LIKELIHOODS, LogAdapter, chat_cells
from probekit.data.records import Record, follow

_STATE = "scenario_state.json"  # of the JSON files in the folder of a run, the one with its traces
_ORIGINS = {"question": "instance.input", "answer": "instance.references", "response": "result.completions"}


class Helm(LogAdapter):
    tool = "HELM"

    @staticmethod
    def skips(path: Path) -> bool:
        return path.suffix == ".json" and path.name != _STATE and path.with_name(_STATE).is_file()

    @staticmethod
    def records_in(document: dict[str, Any]) -> list[Any] | None:
        return document.get("request_states") if "adapter_spec" in document else None

    def matches(self, record: Record) -> bool:
        return all(isinstance(record.cells.get(name), dict) for name in ("instance", "request"))

    def problem(self, record: Record) -> Record:
        instance, labels = record.cells["instance"], _option_labels(record)
        given, references = instance["input"], instance["references"]
        if given.get("multimedia_content") or record.cells["request"].get("multimodal_prompt"):
            raise record.error(
                "this run shows the model images or sound, and probekit reads text alone. Give a run of text."
            )
        chat = given.get("messages")
        problem = chat_cells(record, chat, "question") if chat else {"question": given["text"]}
        texts = [each["output"].get("text", "") for each in references]
        right = [index for index, each in enumerate(references) if "correct" in each["tags"]]
        accepted = [(labels or texts)[index] for index in right]  # HELM counts any one of them as right
        problem |= {"answer": next(iter(accepted), None), "sample_id": instance.get("id")}
        if labels and "".join(labels).upper() == ascii_uppercase[: len(labels)]:
            problem["choices"], accepted = texts, [each.upper() for each in accepted]
        elif labels:
            listed = "".join(f"\n{label}. {text}" for label, text in zip(labels, texts, strict=True))
            problem["question"] += f"\n{listed}"
        if accepted[1:]:
            problem["aliases"] = accepted[1:]
        return replace(record, cells=problem, origins=_ORIGINS)

    def samples(self, record: Record) -> Iterable[dict[str, Any]]:
        cells, request, result = record.cells, record.cells["request"], record.cells.get("result") or {}
        if "reference_index" in cells or request.get("echo_prompt"):
            raise record.error(LIKELIHOODS)
        for completion in result["completions"] if result.get("success") else ():
            text = completion["text"]
            if request.get("messages"):
                sent = chat_cells(record, request["messages"])
            else:  # HELM gives a chat model the prompt as a user's message. A reply to that begins with no space
                sent = {"prompt" if text.startswith(" ") else "sent_message": request["prompt"]}
            is_a_letter = text.strip(" \n.") in _option_labels(record)  # which is whole, even at the token limit
            yield sent | {
                "response": text,
                "reasoning": follow(completion, "thinking.text"),
                "finish_reason": None if is_a_letter else follow(completion, "finish_reason.reason"),
                "train_trial_index": cells.get("train_trial_index"),
            }


def _option_labels(record: Record) -> list[str]:
    """There are none unless the references are the options of a multiple-choice problem."""
    count = len(record.cells["instance"]["references"]) if "reference_index" in record.cells else 0
    return list(record.cells.get("output_mapping") or ascii_uppercase[:count])
