import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import reference
from support.probes import random_probe
from support.tiny import make_tokenizer

from probekit.data.problems import Problem
from probekit.engines.interface import Sampling
from probekit.engines.requests import GenerationConfig
from probekit.models.model import Model
from probekit.papers.training.forks import ForkRule, sentence_means
from probekit.papers.training.options import FORK_SIGNALS
from probekit.papers.training.rewards import Reward
from probekit.papers.training.rollouts import Policy, outcome_rollouts

pytestmark = pytest.mark.heavy
PROBLEMS = [Problem(name, f"Pick {name}", "1") for name in "ab"]


@pytest.fixture
def policy(model):
    opened = Model(model, dtype="float32")
    opened.stop_ids = frozenset(range(2, 400, 100))
    return Policy(opened, GenerationConfig(Sampling(60), 3, 0, None, None))


def play(policy, fork_rule):
    rollouts = outcome_rollouts(lambda problems, _: [Reward(0.0)] * len(problems), fork_rule).collect(policy, PROBLEMS)
    return rollouts[:6], rollouts[6:]


@pytest.mark.parametrize("signal", FORK_SIGNALS)
def test_forks_share_exactly_their_prefix_and_their_parents_group(policy, signal):
    parents, forks = play(policy, ForkRule(signal, 2, 1, None, 0.5, random_probe(policy.model)))
    assert forks and len({tuple(each.completion_ids) for each in parents + forks}) == len(parents + forks)
    for fork in forks:
        prefix = fork.completion_ids[: fork.forked_at]
        (parent,) = [each for each in parents if each.completion_ids[: fork.forked_at] == prefix]
        assert (fork.problem, fork.turn.role) == (parent.problem, parent.turn.role)
        assert fork.trace.prompt_token_ids == parent.trace.prompt_token_ids
        assert 0 < fork.forked_at < len(parent.trace.response_token_ids) and len(fork.completion_ids) <= 60
    for each in parents + forks:
        assert (each.completion_ids[-1] in policy.model.stop_ids) == (each.trace.finish_reason == "stop")


def test_a_fork_keeps_the_least_confident_token_if_that_is_at_most_the_threshold(policy, model):
    parents, _ = play(policy, None)
    confidences = []
    for trace in (each.trace for each in parents):
        with torch.no_grad():
            logits = reference.load(model)(torch.tensor([trace.prompt_token_ids + trace.response_token_ids])).logits[0]
        confidences.append(
            -logits[len(trace.prompt_token_ids) - 1 : -2].log_softmax(-1).topk(20).values.mean(1).numpy()
        )
    threshold = float(np.quantile(np.concatenate(confidences), 0.03)) + 1e-4
    expected = [int(each.argmin()) + 1 for each in confidences if (each <= threshold).any()]
    _, forks = play(policy, ForkRule("token-confidence", 1, 1, threshold, 0.5))
    assert [fork.forked_at for fork in forks] == expected != []


def test_sentences_end_at_stops_and_not_within_numbers():
    tokenizer = make_tokenizer()
    ids = [token for letter in "A 1.5 b. Cd!\nEf" for token in tokenizer.encode(letter)]
    assert sentence_means(tokenizer, ids, np.arange(15.0)) == {8: 3.5, 12: 9.5, 13: 12}


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "qwen3_moe"])
def test_the_sampler_follows_an_adapter(model_of, kind):
    torch.manual_seed(0)
    tuned = get_peft_model(
        reference.load(model_of(kind)), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    policy = Policy(Model(model_of(kind), dtype="float32", device="cpu"), None)
    policy.sync_weights(tuned, 1)
    torch.testing.assert_close(policy.model.network.state_dict(), tuned.merge_and_unload().state_dict())
