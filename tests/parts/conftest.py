"""Solutions in which a run of # marks a wrong step and its span, and a probe of each unit."""

import numpy as np
import pytest
from support.tiny import write_jsonl

import probekit

WORDS = ["How", "many", "apples", "does", "the", "farmer", "have", "left", "in", "all"]


def solutions(count, seed):
    """The mark is in the middle of its step, and is sometimes missing, so that no probe is perfect."""
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        steps = [" ".join(generator.choice(WORDS, 4)) + "." for _ in range(generator.integers(2, 5))]
        first = int(generator.integers(len(steps))) if number % 2 else -1
        is_marked = first >= 0 and generator.random() < 0.85
        if is_marked:
            steps[first] = steps[first].replace(" ", " ######## ", 1)
        row = {"id": f"{seed}-{number}", "question": f"Problem {seed} {WORDS[number % 10]} {number}?", "steps": steps}
        rows.append(row | {"label": first, "marked": ["########"] if is_marked else []})
    return rows


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    return [write_jsonl(folder / f"{name}.jsonl", solutions(n, n)) for name, n in (("known", 70), ("new", 40))]


@pytest.fixture(scope="session")
def stores(labelled, model_of, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("stores"), {"signals": ["residual", "topk"], "layers": [0]}
    return [
        probekit.extract(each, model=model_of(), out=folder / each.stem, pool=["steps", "tokens"], **options)
        for each in labelled
    ]


@pytest.fixture(scope="session")
def studies(stores, tmp_path_factory):
    """The results, by unit."""
    folder = tmp_path_factory.mktemp("studies")
    return {
        unit: probekit.probe(stores[0], test=stores[1], unit=unit, label_column=column, out=folder / unit)
        for unit, column in (("step", "label"), ("token", "marked"))
    }
