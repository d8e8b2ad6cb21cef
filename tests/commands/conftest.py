import pytest
import torch
from support.tiny import make_tokenizer
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="session")
def guesser(model_of, tmp_path_factory):
    """A model trained to answer 1 or 2 at random, and then stop."""
    tokenizer, network = make_tokenizer(), AutoModelForCausalLM.from_pretrained(model_of())
    texts = [
        f"<|start|>user\nPick {n}<|end|>\n<|start|>assistant\n\\boxed{{{k}}}<|end|>"
        for n in range(10, 90, 9)
        for k in (1, 2)
    ]
    ids, optimiser = tokenizer(texts, return_tensors="pt")["input_ids"], torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(120):
        optimiser.zero_grad()
        network(ids, labels=ids).loss.backward()
        optimiser.step()
    folder = tmp_path_factory.mktemp("guesser")
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
