"""The files of ARC, OpenBookQA and CommonsenseQA, whose question is an object with a stem and choices."""

from collections.abc import Iterable
from dataclasses import replace

from probekit.data.adapters.base import Adapter
from probekit.data.records import Record, follow

_ORIGINS = {"question": "question.stem", "choices": "question.choices"}


class Ai2(Adapter):
    def matches(self, record: Record) -> bool:
        return isinstance(follow(record.cells, _ORIGINS["question"]), str)

    def convert(self, record: Record) -> Iterable[Record]:
        cells = {name: follow(record.cells, path) for name, path in _ORIGINS.items()}
        return [replace(record, cells=record.cells | cells, origins=_ORIGINS)]
