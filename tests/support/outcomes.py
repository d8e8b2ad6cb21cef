"""Each kind of results, as it would be if all were cut off, if there were no signal, and after a tie."""

from functools import partial
from pathlib import Path

from probekit.core.stats.intervals import Interval, stored
from probekit.store.results import read_results

FROZEN = Path(__file__).parents[1] / "frozen"
CHANCE, GOOD = Interval(0.5, [0.4, 0.6]), Interval(0.8, [0.7, 0.9])
LEVEL, UNCLEAR = Interval(0.0, [-0.1, 0.1]), Interval(0.01, [-0.1, 0.1])


def frozen(name, version=1):
    return read_results(FROZEN / f"{name}-v{version}")


def aucs(value):
    return stored(auc=value, within_problem_auc=value)


def leads(value):
    return stored(difference=value, within_problem_difference=value)


def probe(auc, lead):
    results = frozen("results")
    results["evaluations"] = [own := results["evaluations"][0] | aucs(auc)]
    own["baselines"] = {name: row | aucs(auc) | leads(lead) for name, row in own["baselines"].items()}
    return results


def comparison(auc, lead):
    results = frozen("comparison")
    for each in results["comparisons"]:
        each["selected"] |= leads(lead) | {"reference": aucs(auc), "other": aucs(auc)}
    return results


def solve(accuracy, **changes):
    results = frozen("solve") | changes
    for point in (point for each in results["comparison"]["strategies"] for point in each["points"]):
        point |= stored(accuracy=Interval(accuracy, [accuracy, accuracy + 0.1]), difference=LEVEL)
    return results


def loop(accuracy, **changes):
    results = frozen("loop", 2) | changes
    for row in results["loop"]["rows"]:
        row["accuracy"] |= {"value": accuracy, "ci": [accuracy, accuracy + 0.1]}
        row["difference"] |= stored(value=LEVEL)
    return results


def steer(accuracy, cut_off=0.0):
    results = frozen("steer")
    results["effects"].append(results["effects"][0] | {"strength": 2.0})
    for levels in (results["plain"], results["effects"][0]["steered"]):
        levels["accuracy"]["value"], levels["cut_off"]["value"] = accuracy, cut_off
    return results


def train(**logged):
    results = frozen("train")
    for step in results["stages"][0]["log"]:
        step |= logged
    return results


def trained_well():
    results = train(informative=1)
    results["stages"][0]["log"][-1]["reward/solution"] = 0.5
    return results


def early_exit(cut_off=0, saved=GOOD, gap=LEVEL):
    results = frozen("exit", 2)
    summary = results["early_exit"]
    summary["guarantee"]["cut_off"] = cut_off * summary["guarantee"]["trials"]
    for row in summary["sets"][0]["rules"]:
        row |= stored(saved=saved, more_tokens=gap)
    return results


def steps(*outcomes, auc=GOOD, **verdict):
    """With a set for each outcome."""
    results = frozen("steps", 2)
    own = results["evaluations"][0] | stored(auc=auc)
    keys = [key for key in own if key.endswith("verdict")]
    results["evaluations"] = [
        own | {"name": f"set {place}"} | {key: own[key] | verdict | {"outcome": each} for key in keys}
        for place, each in enumerate(outcomes)
    ]
    return results


def recalibration(auc, gain, lead):
    results = frozen("recalibration", 2) | {"ranking": stored(auc=auc)}
    results["rows"][0] |= stored(more_loss=gain)
    results["rows"][2] |= stored(more_loss=lead)
    return results


def threshold(saved):
    results = frozen("threshold", 2)
    results["rows"][1] |= stored(saved=saved)
    return results


def evaluation(test, *models, **changes):
    """With the first frozen model's `difficulty`, under the name of this test."""
    results = frozen("eval")
    run = results["models"]["tiny"]["difficulty"] | changes
    run["confusion"]["counts"] = [[5, 5, 0], [5, 5, 0], [0, 0, 0]]
    for name in ("accuracy", "balanced_accuracy"):
        run["metrics"][name] |= stored(value=CHANCE)
    run["metrics"]["tokens"] = run["metrics"]["accuracy"]
    gap = {"accuracy": run["metrics"]["accuracy"] | stored(value=LEVEL)}
    pairs = [{"model": name, "minus": models[0], "metrics": gap} for name in models[1:]]
    return results | {"models": {name: {test: run} for name in models}, "pairs": pairs}


_CUT_OFF = {"reason": "Nothing could be scored.", "replies": {"rating": {"replies": 9, "parsed": 0, "cut_off": 9}}}
_CUT_OFF["replies"]["rating"]["examples"] = []
# What makes the results, and words of the headline and of the next step. `probe` and `compare` refuse to train on
# traces that are all cut off.
CASES = {
    "probe, no signal": (partial(probe, CHANCE, UNCLEAR), "not clearly better than chance", "other signals"),
    "probe, tied": (partial(probe, GOOD, LEVEL), "ties with", "use the baseline"),
    "compare, no signal": (partial(comparison, CHANCE, UNCLEAR), "clearly better than chance", "find a probe"),
    "compare, tied": (partial(comparison, GOOD, LEVEL), "ties with", "check that the runs differ"),
    "solve, cut off": (partial(solve, 0, answered=0), "No response gave an answer", "--max-new-tokens"),
    "solve, no signal": (partial(solve, 0), "No answer was right", "easier problems"),
    "solve, tied": (partial(solve, 0.5), "No strategy beat a majority", "--samples 1"),
    "solve, two winners": (partial(frozen, "solve"), "best-of-n and probe-weighted tie", "best-of-n"),
    "loop, cut off": (partial(loop, 0, answered=0), "No response gave an answer", "--max-new-tokens"),
    "loop, no signal": (partial(loop, 0), "No answer was right", "easier problems"),
    "loop, tied": (partial(loop, 0.5), "ties with a majority vote", "more problems"),
    "steer, cut off": (partial(frozen, "steer"), "Every response was cut off", "--max-new-tokens"),
    "steer, no signal": (partial(steer, 0), "Every answer was wrong", "easier problems"),
    "steer, tied": (partial(steer, 0.5), "no clear effect", "more problems"),
    "train, cut off": (train, "learnt nothing", "--max-new-tokens"),
    "train, no signal": (partial(train, cut_off=0), "learnt nothing", "only some of the time"),
    "train, tied": (partial(train, informative=1), "no reward rose", "more steps"),
    "train, a gain": (trained_well, "not yet measured", "probekit eval"),
    "exit, cut off": (partial(early_exit, cut_off=1), "Most traces were cut off", "--thinking-budget"),
    "exit, no signal": (partial(early_exit, saved=LEVEL), "does not clearly save", "--risk"),
    "exit, tied": (early_exit, "The exit probe saves 80%", "--stop think"),
    "exit, beaten": (partial(early_exit, gap=Interval(-9, [-10, -8])), "saves more", "needs no probe"),
    "steps, no signal": (partial(steps, "can't tell", auc=CHANCE), "not clearly better than chance", "other signals"),
    "steps, tied": (partial(steps, "can't tell", tied=True), "ties with a baseline", "other signals"),
    "steps, a later set": (partial(steps, "better", "better", "worse"), "loses to a baseline on set 2", "only for"),
    "recalibration, no signal": (partial(recalibration, CHANCE, GOOD, LEVEL), "better than chance", "train a new"),
    "recalibration, tied": (partial(recalibration, GOOD, LEVEL, GOOD), "no clear difference", "keep the probe"),
    "threshold, no signal": (partial(threshold, LEVEL), "does not clearly save", "--risk"),
    "eval, cut off": (partial(evaluation, "accuracy", "a", "b", **_CUT_OFF), "could not be scored", "--max-new-tokens"),
    "eval, no signal": (partial(evaluation, "difficulty", "a"), "not clearly better than", "another model"),
    "eval, tied": (partial(evaluation, "accuracy", "a", "b"), "a and b tie as the most accurate", "--limit"),
}
