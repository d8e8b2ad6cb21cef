"""Real texts, each with one planted question. The label says whether that is from a word problem or from a quiz.

python -m experiments.planted.texts DATA OUT
"""

import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

SETS = {"short": (600, 50), "development": (40, 500), "long": (280, 500)}  # texts, and the words of each
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_FEWEST_WORDS, _MOST_WORDS = 6, 20  # of a planted question


def shuffled(data: Path, columns: dict[str, str], generator: random.Random) -> list[str]:
    """The texts in one column of each file."""
    found = pd.concat([pd.read_json(data / name, lines=True, dtype=False)[column] for name, column in columns.items()])
    texts = found.str.removeprefix("Question: ").str.removesuffix("\nAnswer:").unique().tolist()
    return generator.sample(texts, len(texts))


def questions(texts: list[str]) -> Iterator[str]:
    """The last sentence of each, if it asks something. None comes twice."""
    last = dict.fromkeys(_SENTENCE_END.split(text.strip())[-1] for text in texts)
    return (each for each in last if each.endswith("?") and _FEWEST_WORDS <= len(each.split()) <= _MOST_WORDS)


def planted(question: str, background: Iterator[str], length: int, generator: random.Random) -> str:
    """A text of this many words, with the question at the start of one of its sentences."""
    words, room = list[str](), length - len(question.split())
    while len(words) < room:
        words += next(background).split()
    starts = [0, *(place for place in range(1, room) if words[place - 1][-1] in ".!?")]
    place = generator.choice(starts)
    return " ".join([*words[:place], question, *words[place:room]])


def main(data: Path, out: Path) -> None:
    generator = random.Random(0)
    replies = shuffled(data, {"halueval/general.jsonl": "chatgpt_response"}, generator)
    background = (sentence for reply in replies for sentence in _SENTENCE_END.split(reply))
    by_label = {
        True: questions(shuffled(data, {"gsm8k/train.jsonl": "question"}, generator)),
        False: questions(shuffled(data, {"triviaqa/sample.jsonl": "context", "arc/easy.jsonl": "query"}, generator)),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, (count, length) in SETS.items():
        labels = [bool(index % 2) for index in range(count)]
        texts = [planted(next(by_label[label]), background, length, generator) for label in labels]
        pd.DataFrame({"text": texts, "label": labels}).to_json(out / f"{name}.jsonl", orient="records", lines=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
