"""MMLU, whose authors' files have no header, and whose copies on the Hub give the right choice by its index."""

from collections.abc import Iterable
from dataclasses import replace

from probekit.data.adapters.base import Adapter
from probekit.data.records import Record

_LETTERS = ["A", "B", "C", "D"]


class Mmlu(Adapter):
    @staticmethod
    def header_for(first_line: list[str]) -> list[str] | None:
        header = ["question", *_LETTERS, "answer"]
        return header if len(first_line) == len(header) and first_line[-1] in _LETTERS else None

    def matches(self, record: Record) -> bool:
        return record.find("subject") is not None

    def convert(self, record: Record) -> Iterable[Record]:
        return [replace(record, answer_is_index=True)]
