"""A new target, and a new kind of probe, are each one class and one line to register it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
from support.planted import plant
from support.probes import random_probe
from support.tiny import read_jsonl

import probekit
from probekit import ProbekitError
from probekit.models.model import Model
from probekit.probes.heads import HEADS
from probekit.probes.heads.base import Head, Projection
from probekit.probes.outputs import read_predictions
from probekit.probes.saved import save_probe
from probekit.probes.targets import TARGETS
from probekit.probes.targets.number import Number
from probekit.store.layout import Feature


class Logarithm(Number):
    name = "logarithm"

    @classmethod
    def accepts(cls, labels):
        return labels.column == "seconds"

    def encode(self, labels):
        return np.log(super().encode(labels))


def test_a_new_target_is_studied_reported_and_saved(tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, Logarithm.name, Logarithm)
    logs = np.random.default_rng(0).normal(0, 3, 60)

    def edit(features):
        features[:, 0, 1] = logs[:, None]

    store = plant(tmp_path / "s.zarr", samples=1, edit=edit, columns={"seconds": np.exp(logs).tolist()}, topk=False)
    results = probekit.probe(store, out=tmp_path / "out", label_column="seconds", layers=[0, 1])
    assert (results["target"], results["selected"]["layer"]) == ("logarithm", 1)
    assert results["evaluations"][0]["verdict"]["outcome"] == "better" and "Spearman" in results.summary()
    assert read_predictions(tmp_path / "out")["prediction"].to_numpy() == pytest.approx(logs, abs=0.05)
    assert probekit.load_probe(tmp_path / "out/probe").scores(probekit.open_store(store)) == pytest.approx(
        logs, abs=0.05
    )


@dataclass(frozen=True, eq=False)
class PeakHead(Head):
    """The highest of the tokens' margins."""

    feature: Feature
    weight: np.ndarray

    kind = "peak"

    @cached_property
    def projections(self):
        return [Projection(self.feature, 0 * self.weight, self.weight[:, None], reduce=lambda rows: rows.max(0))]

    def outputs(self, responses):
        return responses.pooled(self.projections[0]).values.T

    def save(self):
        return {}, {"weight": self.weight}

    @classmethod
    def load(cls, feature, described, tensors):
        return cls(feature, tensors["weight"])


def test_a_new_kind_of_probe_is_saved_and_scores_live_as_it_does_offline(model, tmp_path, monkeypatch):
    linear, folder = random_probe(Model(model, dtype="float32"), partial=None), tmp_path / "probe"
    weight = 20 * linear.direction().weight
    save_probe(replace(linear, head=PeakHead(Feature("mlp", 1, "tokens"), weight)), folder)
    with pytest.raises(ProbekitError, match=r"peak probe.*does not know"):
        probekit.load_probe(folder)

    monkeypatch.setitem(HEADS, PeakHead.kind, PeakHead)
    *_, trace = probekit.monitor(model=model, probe=folder, prompt="Why?", max_new_tokens=8)
    store = probekit.extract([trace], model=model, out=tmp_path / "s.zarr", signals="mlp", layers=1, pool="tokens")
    ((_, tokens),) = store.sequences("mlp.tokens", 1)
    expected = 1 / (1 + np.exp(-(tokens @ weight).max()))
    (scored,) = read_jsonl(probekit.score([trace], model=model, probe=folder, out=tmp_path / "scored.jsonl"))
    assert [trace["score"], scored["score"]] == pytest.approx([expected] * 2, abs=1e-4)
    assert abs(expected - 1 / (1 + np.exp(-(tokens @ weight).mean()))) > 1e-3
