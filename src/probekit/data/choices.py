"""The options of a multiple-choice problem, in the forms that sets give them, and the letter of the right one."""

import re
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from probekit.core.digests import digest
from probekit.data.columns import Columns
from probekit.data.problems import question_hash
from probekit.data.records import Record, follow

_WRONG = ("incorrect_answer_{}", "distractor{}")  # the right option then has a column of its own
_SEPARATE = ("{}", "option_{}", "choice_{}", "op{}")
_BETWEEN_LETTERS = ("", "and", "or", "both", "either", "option", "options", "choice", "choices")


class Choices(NamedTuple):
    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the set's own, which may be numbers

    def letter(self, record: Record, answer: str, integer: bool, is_index: bool) -> str:
        """`is_index` says that the set is known to count from 0."""
        texts, letters = self.texts, ascii_uppercase[: len(self.texts)]
        if answer in self.labels:
            return letters[self.labels.index(answer)]
        if (integer or is_index) and answer.isdigit() and int(answer) < len(texts):
            if answer in texts and texts.index(answer) != int(answer) and not (integer and is_index):
                raise record.error(f"the answer {answer} may be a choice or its index. Give the letter.")
            return letters[int(answer)]
        if answer in texts and answer not in set(letters):
            return letters[texts.index(answer)]
        match = re.fullmatch(r"\(?([A-Za-z])(?:[).:].*)?", answer)
        if match and match[1].upper() in letters:
            return match[1].upper()
        if named := letters_of(answer, len(texts)):
            return ", ".join(named)
        raise record.error(f"the answer {answer!r:.40} is none of the choices. Give a letter, A to {letters[-1]}.")

    def added_to(self, question: str) -> str:
        spaced = " ".join(question.split())
        options = zip(ascii_uppercase, self.texts, strict=False)
        if all(re.search(rf"\b{letter}[).:]", spaced) and " ".join(text.split()) in spaced for letter, text in options):
            return question
        return question + "\n" + "".join(f"\n{ascii_uppercase[i]}) {text}" for i, text in enumerate(self.texts))


def letters_of(text: str, count: int) -> list[str]:
    """In order, if the text is nothing but letters of `count` options: "B", "(A) and (C)", "ACD"."""
    words = [word for word in re.split(r"[\s,;/&+|.()\[\]{}*'\"]+", text) if word.lower() not in _BETWEEN_LETTERS]
    letters = words[0] if len(words) == 1 and words[0].isupper() else [word.upper() for word in words]
    is_valid = set(letters) <= set(ascii_uppercase[:count]) and (len(set(letters)) == len(letters) or len(words) > 1)
    return sorted(set(letters)) if is_valid else []


def take_choices(columns: Columns, has_answer: bool) -> Choices:
    value, labels = columns.take("choices", "options"), list[Any]()
    if value is None and has_answer and not columns.exact:
        value = _separate(columns)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = columns.as_list(f"[{value}]", "choices")[0]  # type: ignore[index]
    if isinstance(value, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        labels = value["label"] if isinstance(value.get("label"), list) else []
        value = value.get("text", [value[key] for key in sorted(value)])
    items = columns.as_list(value, "choices") or []
    if items and all(isinstance(item, dict) for item in items):
        labels, items = [follow(item, "label") for item in items], [follow(item, "text") or item for item in items]
    texts = [(columns.as_text(item, "choice") or "").strip() for item in items]
    if len(texts) > len(ascii_uppercase):
        raise columns.record.error(f"{len(texts)} choices are more than there are letters. Keep at most 26.")
    marks = [re.match(rf"\(?{ascii_uppercase[i]}\s?[).:]\s*", text, re.I) for i, text in enumerate(texts)]
    if all(marks) and not columns.exact:
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
    return Choices(tuple(texts), tuple(map(str, labels)) if len(labels) == len(texts) else ())


def take_wrong_options(columns: Columns) -> list[str]:
    if not columns.find(*(form.format(1) for form in _WRONG)):
        return []
    names = [columns.find(form.format(number)) for form in _WRONG for number in range(1, 10)]
    return list(filter(None, (columns.text(name) for name in names if name)))


def shuffled(options: list[str], question: str, seed: int) -> tuple[Choices, str]:
    """And the new letter of the first option."""
    order = sorted(range(len(options)), key=lambda index: digest("options", seed, question_hash(question), index))
    return Choices(tuple(options[index].strip() for index in order)), ascii_uppercase[order.index(0)]


def _separate(columns: Columns) -> list[Any] | None:
    """Columns such as A, B, C and D."""
    for form in _SEPARATE:
        found = (columns.find(form.format(letter)) for letter in ascii_uppercase[:10])
        names = list(filter(None, takewhile(bool, found)))
        if len(names) >= (4 if form == "{}" else 2):  # a, b and c may well be a problem's numbers
            cells = [columns.rest.pop(name) for name in names]
            while cells and cells[-1] in (None, ""):
                cells.pop()
            return cells
    return None
