"""Votes and calibrated rules in a request, on a model that answers 1 or 2."""

import shutil
from collections import Counter

import openai
import pytest
from support.serving import served

import probekit
from probekit import ProbekitError
from probekit.core.files import read_json, write_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def solved(thinker, trained, picks, tmp_path_factory):
    out = tmp_path_factory.mktemp("solved")
    options = {"model": thinker, "probe": trained / "probe", "strategy": "probe-weighted", "samples": 3, "view": 0}
    probekit.solve(picks(range(200, 202)), calibration=picks(range(300, 316)), risk=0.3, out=out, **options)
    results, thresholds = read_json(out / "results.json"), {"abandon": 0.3, "settle": 0.8, "abstain": 0.5}
    for rule in results["rules"]:  # so that each rule acts on some requests, and not on others
        rule["threshold"] = thresholds[rule["name"]]
    write_json(out / "results.json", results)
    return out, thresholds


@pytest.fixture(scope="module")
def server(thinker, trained, solved, tmp_path_factory):
    with served(
        tmp_path_factory.mktemp("serve"), model=thinker, probe=trained / "probe", thresholds=solved[0]
    ) as running:
        yield running


def answer_of(choice):
    return choice.message.content.rpartition("\\boxed{")[2].rstrip("}") if choice.finish_reason == "stop" else None


def both(server, seed, n=None, **choosing):
    plain = server.chat("Pick 107", n=n or 3, seed=seed)
    return plain, server.chat("Pick 107", n=n, seed=seed, extra={"probekit": choosing})


def test_a_weighted_vote_can_overrule_the_majority(server):
    overruled = 0
    for seed in range(12):
        plain, voted = both(server, seed, 5, strategy="probe-weighted")
        weights, counts = Counter(), Counter(filter(None, map(answer_of, plain.choices)))
        for choice in filter(answer_of, plain.choices):
            weights[answer_of(choice)] += choice.probekit["score"]
        ((winner, weight),), (choice,) = weights.most_common(1), voted.choices
        assert answer_of(choice) == choice.probekit["answer"] == winner
        assert (choice.probekit["agreement"], choice.probekit["assurance"]) == pytest.approx(
            (counts[winner] / 5, weight / 5)
        )
        overruled += winner != counts.most_common(1)[0][0]
    assert overruled


def test_an_answer_under_the_threshold_is_withheld(server, solved):
    outcomes = set()
    for seed in range(12):
        (choice,) = server.chat("Pick 107", seed=seed, extra={"probekit": {"stop": "abstain"}}).choices
        withheld = choice.probekit["assurance"] < solved[1]["abstain"] or not any(
            each["answer"] for each in choice.probekit["samples"]
        )
        assert (
            choice.probekit["abstained"] == (choice.message.content is None) == bool(choice.message.refusal) == withheld
        )
        outcomes.add(withheld)
    assert outcomes == {True, False}


def test_a_sample_is_abandoned_where_its_running_score_falls_under_the_threshold(server, solved):
    saved = 0
    for seed in range(6):
        chunks = [chunk.choices[0] for chunk in server.chat("Pick 107", n=3, seed=seed, stream=True)]
        low = {
            each.index for each in chunks if not each.finish_reason and each.probekit["score"] < solved[1]["abandon"]
        }
        plain, cut = both(server, seed, stop="abandon")
        assert {i for i, each in enumerate(cut.choices[0].probekit["samples"]) if each.get("abandoned")} == low
        saved += plain.usage.completion_tokens - cut.usage.completion_tokens
    assert saved > 0


def test_a_settled_vote_draws_no_more_samples(server, solved):
    counts = set()
    for seed in range(8):
        plain, settled = both(server, seed, stop="settle")
        samples = settled.choices[0].probekit["samples"]
        assert settled.usage.completion_tokens == sum(len(each.token_ids) for each in plain.choices[: len(samples)])
        assert (len(samples) == 1) == (bool(samples[0]["answer"]) and samples[0]["score"] >= solved[1]["settle"])
        counts.add(len(samples))
    assert min(counts) < 3


@pytest.mark.parametrize("other", [{"n": 5}, {"temperature": 0.1}, {"max_tokens": 500}])
def test_a_rule_is_refused_under_other_sampling(server, other):
    with pytest.raises(openai.BadRequestError, match="holds only as it was calibrated"):
        server.chat(extra={"probekit": {"stop": "abstain"}}, **other)


def test_thresholds_of_another_probe_are_refused(thinker, trained, solved, probe_for, tmp_path):
    with pytest.raises(ProbekitError, match="not calibrated with this probe"):
        probekit.serve(model=thinker, probe=probe_for(thinker), thresholds=solved[0], port=0)
    again = shutil.copytree(solved[0], tmp_path / "again")
    with pytest.raises(ProbekitError, match="Two folders"):
        probekit.serve(model=thinker, probe=trained / "probe", thresholds=[solved[0], again], port=0)
