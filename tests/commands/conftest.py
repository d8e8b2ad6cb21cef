from pathlib import Path

import pytest
from support.tiny import make_tokenizer, taught


@pytest.fixture(scope="session")
def guesser(model_of, tmp_path_factory):
    """A model trained to answer 1 or 2 at random, and then stop."""
    texts = [
        f"<|start|>user\nPick {n}<|end|>\n<|start|>assistant\n\\boxed{{{k}}}<|end|>"
        for n in range(10, 90, 9)
        for k in (1, 2)
    ]
    rows = [([], ids) for ids in make_tokenizer()(texts)["input_ids"]]
    return Path(taught(model_of(), tmp_path_factory.mktemp("guesser"), rows, 120))
