"""Stores whose features are made up, so that the right answer is known."""

import numpy as np

from probekit.core.digests import digest
from probekit.store.groups import start_store
from probekit.store.labels import LabelRow, LabelTable
from probekit.store.layout import Entry, Grid, TraceValues
from probekit.store.parts import write_part

LAYERS, WIDTH = 4, 12
SETTINGS = {"tokenizer": "t", "dtype": "float32", "first_tokens": 16, "top_k": 20, "attention_stride": 32}


def plant(path, *, problems=60, samples=6, signal=0.0, difficulty=0.0, seed=0, weights="w", start=0, **options):
    """`signal` puts each trace's label into layer 2; `difficulty` puts only its problem's odds into layer 1.

    Options: `correct` and `cut_off` (arrays by trace), `topk` (False to leave it out), `pools`, `layer`,
    `length_tells`, `lengths`, `question`, `answers`, `ig` and `attention` (the label's strength in each),
    `columns` (lists by trace),
    `mlp_tokens(row, length)` (which gives a trace's [layer, token, column]),
    `edit(features)` and `edit_tokens(row, tokens)`.
    """
    generator = np.random.default_rng(seed)
    count, pools = problems * samples, options.get("pools", ("mean",))
    odds = np.repeat(generator.normal(0, 1.5, problems), samples)
    correct = options.get("correct", generator.random(count) < 1 / (1 + np.exp(-odds)))
    features = generator.normal(size=(count, len(pools), LAYERS, WIDTH)).astype(np.float32)
    features[:, :, options.get("layer", 2), 3] += signal * np.array([bool(each) for each in correct])[:, None]
    features[:, :, 1, 5] += difficulty * odds[:, None]
    options.get("edit", lambda _: None)(features)
    plan = {"mlp": Grid((*pools, *["tokens"] * ("mlp_tokens" in options)), tuple(range(LAYERS)))}
    if options.get("topk", True):
        plan["topk"] = Grid(("mean", "tokens"), (None,))
    if "ig" in options:
        plan["ig"] = Grid((None,), (None,))
    if "attention" in options:
        plan["attention"] = Grid(("mean",), (0,))

    records, labels = [], {}
    for row in range(count):
        problem, name = start + row // samples, f"{start + row // samples}-{row % samples}"
        length = int(generator.integers(5, 30)) + (20 if options.get("length_tells") and not correct[row] else 0)
        length = int(options["lengths"][row]) if "lengths" in options else length
        question = options.get("question", "question {}").format(problem)
        response = " ".join(f"w{word}" for word in generator.integers(30, size=8))
        vectors, sequences = {"mlp": features[row]}, {"token_ids": np.zeros(4 + length, np.int32)}
        if "mlp_tokens" in options:
            sequences["mlp.tokens"] = options["mlp_tokens"](row, length).astype(np.float32)
        if "topk" in plan:
            tokens = generator.normal(-5, 1, (length, 22)).astype(np.float32)
            tokens[:, 21] *= -1  # the entropy, which a model's own samples match in their surprise
            options.get("edit_tokens", lambda *_: None)(row, tokens)
            vectors["topk"] = tokens.mean(0)[None, None]
            sequences |= {"topk.tokens": tokens, "confidence": -tokens[:, :20].mean(1)}
        if "ig" in plan:
            vectors["ig"] = generator.normal(options["ig"] * correct[row], 1, (1, 1, 32)).astype(np.float32)
            sequences["ig.completeness"] = np.array([0.01, -1, -2], np.float32)
        if "attention" in plan:
            vectors["attention"] = generator.normal(options["attention"] * correct[row], 1, (1, 1, 6)).astype(
                np.float32
            )
        entry = Entry(name, digest(name, response), 4, length)
        records.append(TraceValues(entry, (question, response), vectors, sequences))
        label = None if correct[row] is None else bool(correct[row])
        answer = str(options["answers"][row]) if "answers" in options else response
        cut_off, columns = options.get("cut_off", [False] * count)[row], options.get("columns", {})
        cells = {column: values[row] for column, values in columns.items()}
        labels[name] = LabelRow(str(problem - start), label, bool(cut_off), None, entry.digest, answer, cells or None)
    settings = SETTINGS | {"weights": weights}
    start_store(path, {"model": f"planted-{weights}", "revision": None, "layers": LAYERS} | settings)
    LabelTable(path).update(labels, [{"temperature": 0.7}], {})
    for first in range(0, count, 200):
        write_part(path, plan, records[first : first + 200], settings)
    return path
