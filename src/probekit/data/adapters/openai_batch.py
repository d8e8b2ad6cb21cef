"""The lines of an OpenAI batch: its input, and its output, which holds no questions."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from probekit.data.adapters.base import Adapter, ReadSettings
from probekit.data.chats import CHAT, response_cells
from probekit.data.columns import QUESTION, Columns
from probekit.data.records import Record, follow

_OF_A_REQUEST = {"tools": "tools", "functions": "tools", "instructions": "system"}  # a key of its body, and its column


class OpenAiBatch(Adapter):
    def __init__(self, settings: ReadSettings) -> None:
        super().__init__(settings)
        self._requests: dict[str, Record] = {}
        for request in settings.requests or ():
            name = Columns(request).text("custom_id", "id", "problem_id")
            if name is None or name in self._requests:
                raise request.error("each request needs a custom_id of its own.")
            self._requests[name] = request

    def matches(self, record: Record) -> bool:
        return "custom_id" in record.cells and not self.settings.text_column

    def convert(self, record: Record) -> Iterable[Record]:
        if not (isinstance(record.cells.get("response"), dict) or record.cells.get("error")):
            return [_with_chat(record)]
        choices = _choices(record)
        if not choices:
            self.settings.notices.count(record, "left out {} request(s) of the batch that failed")
        shared = {name: cell for name, cell in record.cells.items() if name not in ("id", "response", "error")}
        answers = []
        for index, choice in enumerate(choices):
            message = choice["message"] if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
            cells = shared | {"id": f"{shared['custom_id']}{f'-{index}' if choices[1:] else ''}"}
            cells |= response_cells(record, message) | {"finish_reason": choice.get("finish_reason")}
            answers.append(self._with_question(_with_chat(replace(record, cells=cells))))
        return answers

    def _with_question(self, answer: Record) -> Record:
        name = str(answer.cells["custom_id"])
        if name in self._requests:
            return replace(answer, cells=self._requests[name].cells | answer.cells)
        if self.settings.requests is not None:
            raise answer.error(f"--requests has no request {name!r}. Give the file that this batch was made from.")
        if answer.find(*QUESTION, *CHAT, self.settings.columns.question_column or "") is None:
            raise answer.error(
                "a batch's output holds no questions. Give its input file, or a table with custom_id, question and "
                "answer, as --requests."
            )
        return answer


def _with_chat(record: Record) -> Record:
    """A line of the input has its chat in `body`."""
    body = record.cells.get("body")
    turns = isinstance(body, dict) and (body.get("messages") or body.get("input") or body.get("prompt"))
    if not (body and turns):
        return record
    cells = {name: cell for name, cell in record.cells.items() if name not in ("body", "method", "url")}
    cells["messages"] = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    return replace(record, cells=cells | {name: body[key] for key, name in _OF_A_REQUEST.items() if body.get(key)})


def _choices(record: Record) -> list[dict[str, Any]]:
    """As a chat completion has them. There are none if the request failed."""
    response = record.cells.get("response")
    if record.cells.get("error") or not response or response.get("status_code", 200) != 200:
        return []
    body = response.get("body") or response
    output, choices = follow(body, "output"), follow(body, "choices")
    if isinstance(output, list):  # of the Responses API
        messages = [item for item in output if follow(item, "type") == "message"]
        calls = [item for item in output if follow(item, "type") == "function_call"]
        parts = [part for item in messages if isinstance(item.get("content"), list) for part in item["content"]]
        message = {"content": [follow(part, "refusal") or part for part in parts], "tool_calls": calls}
        return [{"message": message, "finish_reason": "length" if body.get("status") == "incomplete" else "stop"}]
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise record.error("the response has no choices. probekit reads batches of chats, completions and responses.")
    return choices
