"""The stacked probe and `combined`."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from support.drawing import page_text
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.probes.blending import Blender
from probekit.probes.crossfit import BinaryCV, assign_folds
from probekit.probes.outputs import read_predictions

pytestmark = pytest.mark.usefixtures("quick_text")
PROBLEMS, SAMPLES = 100, 6


def spread_out(path, seed, start=0, layers=(0, 2, 3), **options):
    """A little of the label in several layers, and a little in the tokens' log-probabilities."""
    correct = options.pop("correct", None)
    truth = np.random.default_rng([seed, 1]).random(PROBLEMS * SAMPLES) < 0.4

    def edit(features):
        features[:, -1, layers, 0] += 0.9 * truth[:, None]

    def edit_tokens(row, tokens):
        tokens[:, 20] += 0.25 * truth[row]

    options = {"problems": PROBLEMS, "edit": edit, "edit_tokens": edit_tokens} | options
    return plant(path, seed=seed, start=start, correct=truth if correct is None else correct, **options)


def best_possible(store):
    """The AUC of the true likelihood ratio."""
    tokens = dict(store.sequences("topk.tokens"))
    evidence = [0.25 * (tokens[trace][:, 20] + 5 - 0.125).sum() for trace in store.traces["id"]]
    evidence += 0.9 * sum(store.features("mlp", layer)[:, 0] for layer in (0, 2, 3))
    return roc_auc_score(store.traces["correct"].astype(bool), evidence)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    train, test = spread_out(folder / "train.zarr", 0), spread_out(folder / "test.zarr", 1, start=1000)
    return folder, probekit.probe(train, test=test, out=folder / "out")


@pytest.mark.heavy
def test_it_gathers_what_is_spread_over_layers_and_probabilities(study):
    folder, results = study
    read = {(each["signal"], each["layer"]) for each in results["stack"]["members"] if each["coefficient"] > 0.2}
    assert {("mlp", 0), ("mlp", 2), ("mlp", 3)} <= read and ("mlp", 1) not in read
    assert (results["stack"]["uses_activations"], results["stack"]["folds_with_activations"]) == (True, 5)
    for evaluation, name in zip(results["evaluations"], ("train.zarr", "test.zarr"), strict=True):
        stacked, combined = evaluation["stacked"], evaluation["baselines"]["combined"]
        assert 0.65 < combined["auc"] < 0.8 and evaluation["auc"] < 0.8
        assert stacked["auc"] == pytest.approx(best_possible(probekit.open_store(folder / name)), abs=0.05)
        assert stacked["verdict"]["outcome"] == stacked["within_problem_verdict"]["outcome"] == "better"
        assert stacked["baselines"]["combined"]["difference"] == pytest.approx(stacked["auc"] - combined["auc"])
        assert stacked["ece"] < 0.06
    assert "The stacked probe adds" in page_text(results) and "falls back" not in page_text(results)


@pytest.mark.heavy
def test_the_saved_stack_gives_the_reported_scores_and_follows_its_documented_format(study):
    folder, results = study
    tested = read_predictions(folder / "out").query("fold < 0")
    probe, store = probekit.load_probe(folder / "out/stacked-probe"), probekit.open_store(folder / "test.zarr")
    assert probe.probabilities(store) == pytest.approx(tested["stacked_score"], abs=1e-5)
    reported = results["evaluations"][1]["stacked"]["auc"]
    assert roc_auc_score(tested["correct"], tested["stacked_score"]) == pytest.approx(reported)

    stack, tokens = probe.head, dict(store.sequences("topk.tokens"))[store.traces["id"][0]].astype(float)
    logprob, entropy, confidence = tokens[:, 20], tokens[:, 21], -tokens[:, :20].mean(1)
    inputs = [logprob.mean(), logprob.min(), np.log(0.01 - logprob.sum()), entropy.mean(), entropy.max()]
    inputs += [confidence.mean(), confidence.min()]
    inputs += [np.interp(np.log(len(tokens)), ends, [0, 1]) for ends in zip(stack.knots, stack.knots[1:], strict=False)]
    inputs += [(store.features(*each.feature)[0] - each.centre) @ each.weight for each in stack.members]
    assert expit(np.dot(inputs, stack.coefficients) + stack.intercept) == pytest.approx(
        tested["stacked_score"].iloc[0], abs=1e-5
    )
    assert {path.name for path in (folder / "out/stacked-probe").iterdir()} == {
        "probe.json",
        "probe.safetensors",
        "README.md",
    }


@pytest.mark.heavy
def test_it_is_never_mistaken_for_a_single_probe(study):
    folder, _ = study
    with pytest.raises(ProbekitError, match=r"probabilities\(store\)"):
        probekit.load_probe(folder / "out/stacked-probe").predict_proba(np.zeros((1, 12)))


@pytest.mark.heavy
def test_a_folds_own_labels_have_no_say_in_its_scores(study, tmp_path):
    before = read_predictions(study[0] / "out").query("set == 'in-distribution'")
    own = (before["fold"] == 2).to_numpy()
    probekit.probe(
        spread_out(tmp_path / "train.zarr", 0, correct=before["correct"].to_numpy() ^ own), out=tmp_path / "out"
    )
    after = read_predictions(tmp_path / "out")
    for column in ("score", "stacked_score", "combined_score"):
        moved = np.abs(after[column] - before[column])
        assert moved[own].max() < 2e-3 < 0.05 < moved[~own].max()


@pytest.mark.heavy
def test_test_sets_have_no_say_in_it(study, tmp_path):
    probekit.probe(study[0] / "train.zarr", out=tmp_path / "out")
    assert len({(each / "out/stacked-probe/probe.safetensors").read_bytes() for each in (tmp_path, study[0])}) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("activations", ["noise", "a copy of the log-probability"])
def test_where_activations_add_nothing_it_falls_back_and_says_so(tmp_path, no_umap, activations):
    store = probekit.open_store(spread_out(tmp_path / "noise.zarr", 2, layers=(), pools=("first", "last", "mean")))
    if activations != "noise":
        logprob = store.features("topk")[:, 20]

        def edit(features):
            features[:, :, 2, 0] = 3 * logprob[:, None]

        store = spread_out(tmp_path / "copy.zarr", 2, edit=edit, pools=("first", "last", "mean"))
    results = probekit.probe(store, out=tmp_path / "out")
    evaluation = results["evaluations"][0]
    assert (results["stack"]["uses_activations"], results["stack"]["folds_with_activations"]) == (False, 0)
    assert evaluation["stacked"]["auc"] == evaluation["baselines"]["combined"]["auc"] > 0.7
    assert "better" not in (evaluation["stacked"]["verdict"]["outcome"], evaluation["verdict"]["outcome"])
    assert "falls back to token probabilities and length" in page_text(results)
    assert {each.feature.signal for each in probekit.load_probe(tmp_path / "out/stacked-probe").head.members} <= {
        "topk"
    }


@pytest.mark.heavy
def test_combined_is_the_same_whatever_is_swept(study, tmp_path):
    narrow = probekit.probe(study[0] / "train.zarr", out=tmp_path / "out", signals="mlp", layers=1)
    combined = [each["evaluations"][0]["baselines"]["combined"]["auc"] for each in (narrow, study[1])]
    assert combined[0] == combined[1]


@pytest.mark.heavy
def test_a_pool_that_some_traces_lack_can_be_a_member_and_no_topk_is_needed(tmp_path):
    def edit(features):
        features[:, 1, 2] = np.random.default_rng(5).normal(size=features[:, 1, 2].shape)
        features[::7, 0] = np.nan

    options = {"signal": 3, "pools": ("answer", "mean"), "edit": edit, "topk": False}
    train, test = plant(tmp_path / "a.zarr", **options), plant(tmp_path / "b.zarr", start=100, seed=1, **options)
    other = plant(tmp_path / "c.zarr", start=200, seed=2, topk=False)
    results = probekit.probe(train, test=[test, other], out=tmp_path / "out")
    _, tested, lacking = results["evaluations"]
    assert tested["auc"] < 0.6 and tested["stacked"]["auc"] > 0.9 and tested["stacked"]["unscored"] == 0
    assert tested["baselines"]["combined"]["reason"] == "the topk signal is not stored"
    assert "pool answer is not stored for c" in lacking["stacked"]["reason"]
    scores = probekit.load_probe(tmp_path / "out/stacked-probe").probabilities(probekit.open_store(test))
    assert scores == pytest.approx(read_predictions(tmp_path / "out").query("set == 'b'")["stacked_score"], abs=1e-5)


def test_the_second_level_minimises_its_plainly_written_loss():
    generator = np.random.default_rng(0)
    problems, columns = np.repeat(np.arange(30), 5).astype(str), generator.normal(size=(150, 3))
    labels = generator.random(150) < expit(columns @ [-1, 1, -1])
    cv = BinaryCV(labels, problems, assign_folds(problems, 0), within=True)

    def loss(vector):
        log_odds, total = columns @ vector[1:] + vector[0], 5 * vector[1:] @ vector[1:]
        for problem in set(problems[cv.folds != 1]):
            right, wrong = (log_odds[(problems == problem) & (labels == side)] for side in (True, False))
            total -= np.log(expit(right)).sum() + np.log(expit(-wrong)).sum()
            if pairs := [-np.log(expit(a - b)) for a in right for b in wrong]:
                total += 5 * np.mean(pairs)
        return total

    expected = minimize(loss, np.zeros(4), bounds=[(None, None)] * 2 + [(0, None)] * 2).x
    blend = Blender(cv, 1).fit(columns, free=1)
    assert [blend.intercept, *blend.coefficients] == pytest.approx(expected, abs=1e-3)
    assert blend.coefficients[0] < -0.3 and blend.coefficients[2] == 0


@pytest.mark.heavy
@pytest.mark.parametrize(("problems", "options"), [(9, {}), (20, {"signals": "topk"})])
def test_it_does_not_say_that_untried_activations_add_nothing(tmp_path, problems, options):
    results = probekit.probe(plant(tmp_path / "s.zarr", signal=4, problems=problems), out=tmp_path / "out", **options)
    assert "Activations were not tried" in page_text(results) and "add nothing" not in page_text(results)


@pytest.mark.heavy
def test_a_strong_signal_gets_in_with_few_problems_of_one_sample(tmp_path):
    results = probekit.probe(plant(tmp_path / "s.zarr", signal=4, problems=40, samples=1), out=tmp_path / "out")
    assert results["stack"]["folds_with_activations"] == 5 and results["evaluations"][0]["stacked"]["auc"] > 0.85
