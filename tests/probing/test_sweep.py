"""`probe` when it is stopped, runs out of disk, or shares its machine."""

import errno
import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support.planted import plant
from threadpoolctl import threadpool_info

import probekit
from probekit import ProbekitError
from probekit.probes import parallel
from probekit.probes.crossfit import C_GRID, BinaryCV, assign_folds
from probekit.probes.learners import Learner
from probekit.store.results import writing_results

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_text")]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {
        "stores": plant(folder / "a.zarr", problems=30, signal=1),
        "test": plant(folder / "b.zarr", problems=10, start=99, signal=1),
    }


@pytest.fixture(scope="module")
def unbroken(stores, tmp_path_factory):
    probekit.probe(**stores, out=(out := tmp_path_factory.mktemp("unbroken")))
    return files(out)


def files(folder):
    found = (each for each in folder.rglob("*") if each.is_file() and each.name != "config.json")  # it names its folder
    return {str(each.relative_to(folder)): each.read_bytes() for each in found}


class Fits(list):
    """The features that were fitted. With `most`, the job is interrupted after that many."""

    most = None


@pytest.fixture
def fits(monkeypatch):
    seen, fit = Fits(), parallel.fit_candidate

    def watched(feature, *others):
        if len(seen) == seen.most:
            raise KeyboardInterrupt
        seen.append(feature)
        return fit(feature, *others)

    monkeypatch.setattr(parallel, "fit_candidate", watched)
    return seen


def test_a_stopped_sweep_fits_no_feature_twice_and_ends_as_an_unbroken_one(stores, unbroken, fits, tmp_path):
    fits.most = 3
    with pytest.raises(KeyboardInterrupt):
        probekit.probe(**stores, out=tmp_path)
    fits.most = None
    probekit.probe(**stores, out=tmp_path)
    assert len(fits) == len(set(fits)) == 5
    assert files(tmp_path) == unbroken


def test_what_was_fitted_for_other_inputs_is_not_used(stores, unbroken, fits, tmp_path):
    fits.most = 3
    with pytest.raises(KeyboardInterrupt):
        probekit.probe(**stores, out=tmp_path, seed=1)
    fits.most = None
    probekit.probe(**stores, out=tmp_path)
    assert files(tmp_path) == unbroken


def test_an_out_that_cannot_be_written_or_is_in_use_is_refused_before_the_sweep(stores, fits, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        probekit.probe(**stores, out=tmp_path / "file/out")
    with writing_results(tmp_path / "out", "probe"), pytest.raises(ProbekitError, match="Another command is writing"):
        probekit.probe(**stores, out=tmp_path / "out")
    assert not fits


def test_a_full_disk_leaves_the_earlier_results_whole(stores, unbroken, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    probekit.probe(**stores, out=tmp_path)
    monkeypatch.setattr("probekit.store.results.write_results", full)  # the last file, after the new probes
    with pytest.raises(OSError, match="No space left"):
        probekit.probe(**stores, out=tmp_path, seed=1)
    assert {name: content for name, content in files(tmp_path).items() if not name.startswith(".sweep")} == unbroken


def test_features_are_fitted_side_by_side_on_one_thread_each(stores, unbroken, tmp_path, monkeypatch):
    """Threads that share a product spin while they wait, which is very slow on a busy machine."""
    threads, fit, before = set(), parallel.fit_candidate, torch.get_num_threads()

    def watched(*arguments):
        threads.update([torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())])
        return fit(*arguments)

    monkeypatch.setattr(parallel, "fit_candidate", watched)
    torch.set_num_threads(3)
    try:
        probekit.probe(**stores, out=tmp_path)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert threads == {1}
    assert files(tmp_path) == unbroken


def test_a_large_sweep_stops_at_the_best_penalty_and_loses_next_to_nothing(tmp_path, monkeypatch):
    store = plant(tmp_path / "s.zarr", problems=100, signal=1, topk=False)
    whole = probekit.probe(store, out=tmp_path / "whole")
    monkeypatch.setattr("probekit.probes.targets.binary.LARGE", 1)
    quick = probekit.probe(store, out=tmp_path / "quick")
    assert quick["selected"] == whole["selected"]
    assert quick["evaluations"][0]["auc"] == pytest.approx(whole["evaluations"][0]["auc"], abs=0.005)
    assert json.dumps(quick["features"]) != json.dumps(whole["features"])


def test_a_large_sweep_goes_past_a_level_stretch_to_a_signal_in_faint_directions():
    draw, problems = np.random.default_rng(0), np.arange(8192) // 8
    labels, hidden = draw.random(8192) < 0.4, draw.standard_normal((8192, 256))
    hidden[:, 0] += 0.8 * labels
    hidden[:, 220:236] += 0.3 * labels[:, None]
    values = (hidden / np.arange(1, 257) @ np.linalg.qr(draw.standard_normal((256, 256)))[0]).astype(np.float32)
    cv, aucs = BinaryCV(labels, problems, assign_folds(problems, 0), within=False), []
    for enough in (None, partial(cv.is_past_peak, False)):
        fits = Learner(torch.device("cpu")).fit(values, labels, cv.training, C_GRID, enough)
        aucs.append(roc_auc_score(labels, cv.cross_fit(fits.margins, first_peak=bool(enough)).held_out))
    assert aucs[1] == pytest.approx(aucs[0], abs=0.005)
    assert aucs[0] > 0.78


def test_long_traces_take_no_more_memory_than_was_announced(tmp_path):
    store = plant(tmp_path / "s.zarr", problems=20, lengths=np.full(120, 16_000))
    announced = probekit.probe(store, out=tmp_path / "out", dry_run=True)
    tracemalloc.start()
    probekit.probe(store, out=tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 22 * 16_000 * 120 / 2  # half of the tokens' values
    assert peak < announced["memory_bytes"]
