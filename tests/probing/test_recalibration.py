"""`recalibrate`, on a probe of two classes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.probes.recalibration import assess

pytestmark = pytest.mark.usefixtures("quick_text")


def drifted(path, drift, seed, problems=40, **options):
    """Every trace looks better than it is."""

    def edit(features):
        features[:, :, 2, 3] += drift

    return plant(path, problems=problems, samples=3, signal=2, edit=edit, seed=seed, start=1000 * seed, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recalibration")
    probekit.probe(drifted(folder / "train.zarr", 0, 0, 80), out=folder / "out", signals="mlp", layers=2)
    return folder


@pytest.mark.parametrize("name", ["probe", "stacked-probe"])
def test_it_mends_a_drift_on_traces_that_it_never_saw(trained, tmp_path, name):
    few, many = (
        drifted(tmp_path / "few.zarr", 2.5, 1),
        probekit.open_store(drifted(tmp_path / "many.zarr", 2.5, 2, 100)),
    )
    results = probekit.recalibrate(few, probe=trained / "out" / name, out=tmp_path / "out")
    old, new = (probekit.load_probe(each).scores(many) for each in (trained / "out" / name, tmp_path / "out/probe"))
    share = many.traces["correct"].mean()
    assert old.mean() > share + 0.3 and new.mean() == pytest.approx(share, abs=0.08)
    assert logit(new) == pytest.approx(results["slope"] * logit(old) + results["intercept"], abs=1e-4)
    assert "Recalibrating helped" in results.summary() and "helped" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(ProbekitError, match="labels for 0 problem"):  # it has now seen those too
        probekit.recalibrate([few, trained / "train.zarr"], probe=tmp_path / "out/probe", out=tmp_path / "again")


def test_a_few_labels_in_a_file_do_and_no_drift_is_no_gain(trained, tmp_path, capsys):
    store = probekit.open_store(drifted(tmp_path / "s.zarr", 0, 3))
    pd.DataFrame({"id": store.traces["id"], "label": store.traces["correct"]})[:90:3].to_csv(tmp_path / "labels.csv")
    command = (
        f"recalibrate {store.path} --probe {trained}/out/probe --labels {tmp_path}/labels.csv --out {tmp_path}/out"
    )
    assert main(command.split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "30 problems, with 30 traces" in printed and "helped" not in printed
    assert probekit.load_probe(tmp_path / "out/probe").label is None  # still a probe of correctness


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
    new, probe = drifted(tmp_path / "s.zarr", 0, 4, 12), trained / "out/probe"
    ungraded = drifted(tmp_path / "u.zarr", 0, 5, 12, correct=[None] * 36, columns={"label": [True, False] * 18})
    for store, given, words in (
        (drifted(tmp_path / "m.zarr", 0, 6, 12, weights="other"), {}, "another model"),
        (ungraded, {}, "have no such labels"),
        (new, {"risk": 0.1}, "for an exit probe"),
        (new, {"out": trained / "out"}, "would be replaced"),
        (new, {"probe": "tests/frozen/number-probe-v4"}, "can be recalibrated"),
    ):
        with pytest.raises(ProbekitError, match=words):
            probekit.recalibrate(store, **{"probe": probe, "out": tmp_path / "out"} | given)
    assert not (tmp_path / "out/probe").exists()
