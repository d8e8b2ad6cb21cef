from itertools import product

import pytest
from support.tiny import make_tokenizer, taught

import probekit


@pytest.fixture(scope="package")
def ponderer(model_of, tmp_path_factory):
    """It muses for a while, decides on A (1) or B (2), and goes on. Made to answer before it has decided, it says 0."""
    tokenizer, rows = make_tokenizer(), []
    closing = tokenizer.encode("\n</think>\n\nThe answer is \\boxed")
    for number, (musing, letter) in enumerate(product(range(3), "AB")):
        prompt = tokenizer.encode(f"<|start|>user\nPick {100 + 23 * number}<|end|>\n<|start|>assistant\n")
        steps = ["<think>", *["uv\n\n", "wxyz\n\n"][:musing], f"{letter}\n\n", "cd\n\n", "efg\n\n", "hijklmnopq"]
        for count in range(1, len(steps) + 1):
            thought = tokenizer.encode("".join(steps[:count])) + closing
            reply = tokenizer.encode(f"{{{'_AB'.index(letter) if count > 1 + musing else 0}}}<|end|>")
            rows.append((prompt, thought + reply) if count == len(steps) else (prompt + thought, reply))
    whole = [row for row in rows if len(row[1]) > 9]
    rows += [(prompt, response) for (prompt, _), (_, response) in product(whole[::2], whole)]  # no prompt tells which
    return taught(model_of(head_dim=32), tmp_path_factory.mktemp("ponderer"), rows, 120)


@pytest.fixture(scope="package")
def asking(ponderer):
    return {"model": ponderer, "samples": 1, "max_new_tokens": 96, "prompt_template": "{question}", "temperature": 0.6}


@pytest.fixture(scope="package")
def studied(asking, picks, tmp_path_factory):
    """The results of `run`, on prompts with no references, and on a test set with some."""
    folder = tmp_path_factory.mktemp("exit")
    (folder / "prompts.txt").write_text("\n".join(f"Pick {number}" for number in range(100, 200)))
    options = {"signals": ["topk", "mlp"], "layers": 0, "early_exit": True, "risk": 0.1}
    return probekit.run(
        train=folder / "prompts.txt", test=picks(range(200, 230), "2"), out=folder / "run", **asking, **options
    )
