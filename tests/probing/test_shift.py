"""After a shift: the stacked probe's fallback, and `recalibrate` on a probe of two classes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.data.steps import RULE
from probekit.probes.heads.stacked import Fallback
from probekit.probes.outputs import read_predictions
from probekit.probes.recalibration import assess
from probekit.store.layout import STEP_RULE
from probekit.store.results import read_results

pytestmark = pytest.mark.usefixtures("quick_text")


def drift(features):
    """Every trace looks better than it is."""
    features[:, :, 2, 3] += 2.5


def inverted(features):
    """The values lie where no training trace does, and the probe's own direction is the wrong way up."""
    features[:, :, 2, 3] = 6 - features[:, :, 2, 3]
    features[:, :, 2, 7] += 4


def planted(path, seed, problems, edit=None):
    """The tokens' probabilities tell a little. Layer 2 tells more, and two of its columns always agree."""
    correct = np.random.default_rng([seed, 1]).random(3 * problems) < 0.3

    def edit_features(features):
        features[:, :, 2, 7:] = features[:, :, 2, 6:7]
        edit and edit(features)

    def edit_tokens(row, tokens):
        tokens[:, 20] += 0.3 * correct[row]

    options = {"correct": correct, "edit": edit_features, "edit_tokens": edit_tokens}
    return plant(path, problems=problems, samples=3, signal=2, seed=seed, start=1000 * seed, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shift")
    train, far = planted(folder / "train.zarr", 0, 80), planted(folder / "far.zarr", 9, 60, inverted)
    probekit.probe(train, test=far, out=folder / "out", signals="mlp", layers=2)
    return folder


def test_far_from_its_training_data_the_stack_does_as_the_cheap_features_and_is_not_sure(trained):
    results, table = read_results(trained / "out"), read_predictions(trained / "out").query("set == 'far'")
    near, far = results["evaluations"]
    assert near["stacked"]["auc"] > near["baselines"]["combined"]["auc"] + 0.08
    assert far["auc"] < 0.3 and (table["score"] > 0.9).mean() > 0.8  # the single probe is sure, and wrong
    assert far["stacked"]["auc"] > far["baselines"]["combined"]["auc"] - 0.02 > 0.7
    assert (
        table["stacked_score"].max() < 0.9 and far["stacked"]["ece"] < 0.15 and results["stack"]["trust"]["far"] < 0.1
    )
    probe = probekit.load_probe(trained / "out/stacked-probe")
    near, far = (probe.score_store(probekit.open_store(trained / f"{name}.zarr")) for name in ("train", "far"))
    assert [each.value for each in far] == pytest.approx(table["stacked_score"].tolist(), abs=1e-5)
    assert all(each.far for each in far) and not any(each.far for each in near)


def test_held_out_traces_meet_the_fallback_with_self_consistency_too(tmp_path, monkeypatch):
    monkeypatch.setattr(Fallback, "__call__", lambda _, log_odds, *__: -log_odds)
    store = plant(tmp_path / "s.zarr", problems=40, samples=3, signal=3, answers=np.arange(120) % 2)
    stacked = probekit.probe(store, out=tmp_path / "out", signals="mlp", layers=2)["evaluations"][0]["stacked"]
    assert max(stacked["auc"], stacked["with_self_consistency"]["auc"]) < 0.2


@pytest.mark.parametrize("name", ["probe", "stacked-probe"])
def test_it_mends_a_drift_on_traces_that_it_never_saw(trained, tmp_path, name):
    few, many = (
        planted(tmp_path / "few.zarr", 1, 40, drift),
        probekit.open_store(planted(tmp_path / "many.zarr", 2, 100, drift)),
    )
    results = probekit.recalibrate(few, probe=trained / "out" / name, out=tmp_path / "out")
    old, new = (probekit.load_probe(each).scores(many) for each in (trained / "out" / name, tmp_path / "out/probe"))
    assert old.mean() > 0.6 and new.mean() == pytest.approx(0.3, abs=0.08)  # the chance of being right
    assert logit(new) == pytest.approx(results["slope"] * logit(old) + results["intercept"], abs=1e-4)
    assert "Recalibrating helped" in results.summary() and "helped" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(ProbekitError, match="labels for 0 problem"):  # it has now seen those too
        probekit.recalibrate([few, trained / "train.zarr"], probe=tmp_path / "out/probe", out=tmp_path / "again")


def test_a_few_labels_in_a_file_do_and_no_drift_is_no_gain(trained, tmp_path, capsys):
    store = probekit.open_store(planted(tmp_path / "s.zarr", 3, 40))
    pd.DataFrame({"id": store.traces["id"], "label": store.traces["correct"]})[:90:3].to_csv(tmp_path / "labels.csv")
    command = (
        f"recalibrate {store.path} --probe {trained}/out/probe --labels {tmp_path}/labels.csv --out {tmp_path}/out"
    )
    assert main(command.split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "30 problems, with 30 traces" in printed and "helped" not in printed
    assert probekit.load_probe(tmp_path / "out/probe").label is None  # still a probe of correctness


def test_the_positive_class_is_the_probes_in_any_column(trained, tmp_path):
    probe = probekit.load_probe(trained / "out/probe")
    probe = replace(probe, recipe=probe.recipe | {"label": {"column": "harm", "positive": ["0"]}})
    store = plant(tmp_path / "s.zarr", problems=12, samples=1, start=500, columns={"judged": [0, 0, 0, 1] * 3})
    assert probekit.recalibrate(store, probe=probe, label_column="judged", out=tmp_path / "out")["positives"] == 9


@pytest.mark.parametrize("weights", ["w", "other"])
def test_the_running_score_keeps_its_steps_and_is_not_passed_off_as_another_models(trained, tmp_path, weights):
    probe = probekit.load_probe(trained / "out/probe")
    probe = replace(probe, recipe=probe.recipe | {STEP_RULE: RULE})
    store = plant(tmp_path / "s.zarr", problems=12, samples=1, start=500, weights=weights)
    probekit.recalibrate(store, probe=probe, transfer=True, out=tmp_path / "out")
    new = probekit.load_probe(tmp_path / "out/probe")
    assert (new.recipe["weights"], new.recipe[STEP_RULE], bool(new.running)) == (weights, RULE, weights == "w")


def test_a_problem_has_no_say_in_its_own_recalibration():
    """Each problem's traces share a label and a score. Fitted on them all, the noise would seem to be learnt."""
    generator, gains = np.random.default_rng(0), []
    for _ in range(12):
        log_odds = generator.normal(size=10)
        labels = generator.random(10) < expit(log_odds)
        rows, _ = assess(*(np.repeat(each, 9) for each in (log_odds, labels, np.arange(10))), seed=0)
        gains.append(rows[0]["more_loss"])
    assert np.mean(gains) < 0


def test_what_cannot_be_recalibrated_is_refused(trained, tmp_path):
    new, probe = planted(tmp_path / "s.zarr", 4, 12), trained / "out/probe"
    ungraded = plant(tmp_path / "u.zarr", problems=6, correct=[None] * 36, columns={"label": [True, False] * 18})
    for store, given, words in (
        (plant(tmp_path / "m.zarr", problems=6, weights="other"), {}, "another model"),
        (plant(tmp_path / "p.zarr", problems=6, pools=["last"]), {}, "lacks what the probe reads: mlp, layer 2"),
        (ungraded, {}, "have no such labels"),
        (new, {"risk": 0.1}, "for an exit probe"),
        (new, {"out": trained / "out"}, "would be replaced"),
        (new, {"probe": "tests/frozen/number-probe-v4"}, "can be recalibrated"),
    ):
        with pytest.raises(ProbekitError, match=words):
            probekit.recalibrate(store, **{"probe": probe, "out": tmp_path / "out"} | given)
    assert not (tmp_path / "out/probe").exists()
