"""The details that lighteval saves."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from probekit.data.adapters.logs import LIKELIHOODS, LogAdapter, chat_cells, label_of
from probekit.data.columns import is_chat
from probekit.data.records import Record, follow

_ORIGINS = {"question": "doc.query", "answer": "doc.choices", "response": "model_response.text", "correct": "metric"}


class Lighteval(LogAdapter):
    tool = "lighteval"

    def matches(self, record: Record) -> bool:
        return all(isinstance(record.cells.get(name), dict) for name in ("doc", "model_response"))

    def problem(self, record: Record) -> Record:
        doc = record.cells["doc"]
        golds = [doc["choices"][index] for index in _listed(doc["gold_index"])] if doc.get("choices") else []
        accepted = [str(each).strip() for gold in golds for each in _listed(gold)]
        cells = {"question": doc["query"], "answer": {"target": accepted}, "doc_id": doc.get("id")}
        return replace(record, cells=cells, origins=_ORIGINS)

    def samples(self, record: Record) -> Iterable[dict[str, Any]]:
        output = record.cells["model_response"]
        texts, sent = output.get("text") or (), output.get("input")
        if not texts and output.get("logprobs"):
            raise record.error(LIKELIHOODS)
        shared: dict[str, Any] = {"prompt": sent if isinstance(sent, str) else None}
        shared |= chat_cells(record, sent) if is_chat(sent) else {}
        padding = output.get("padded_tokens_count") or 0
        shared["prompt_token_ids"] = (output.get("input_tokens") or [])[padding:] or None
        scores = list((record.cells.get("metric") or {}).values())
        shared["correct"] = label_of(scores[0]) if scores and len(texts) == 1 else None
        for index, text in enumerate(texts):
            ids, reasoning = (follow(output, f"{name}.{index}") for name in ("output_tokens", "reasonings"))
            yield shared | {"response": text, "response_token_ids": ids or None, "reasoning": reasoning}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
