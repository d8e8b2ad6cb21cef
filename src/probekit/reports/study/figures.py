"""The figures of a study's metrics."""

from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.ticker import ScalarFormatter

from probekit.probes.outputs import read_predictions
from probekit.probes.targets.base import Metric
from probekit.reports import style
from probekit.reports.layers import LayerCurves, plot_layers
from probekit.reports.study.metrics import (
    AUCS,
    STACKED,
    Record,
    baseline_name,
    chance_of,
    cross_matrix,
    deciding_metrics,
    measured_baselines,
    metrics_of,
    probes_of,
    relabelled,
    sets_with_roles,
)
from probekit.reports.study.verdicts import contests
from probekit.reports.style import BLUE, GREY, GUIDE, RED, explain, legend_below, panels, panels_in_rows, short
from probekit.reports.wording import placement, signal_name

_MOST_POINTS = 2000


def _colour(probe: str) -> str:
    return RED if probe == STACKED else BLUE


def _measured_sets(results: Record) -> list[Record]:
    """The others would have empty panels. The page says why."""
    first, *tests = results["evaluations"]
    return [first, *(each for each in tests if metrics_of(results)[0].of(each).value is not None)]


def plot_baselines(results: Record) -> np.ndarray:
    evaluations, metrics = _measured_sets(results), deciding_metrics(results)
    probes, baselines = list(probes_of(evaluations[0]))[::-1], measured_baselines(results)
    names, colours = [*probes, *map(baseline_name, baselines)], [*map(_colour, probes), *[GREY] * len(baselines)]
    axes = panels(len(evaluations), len(metrics), 4.2, 0.45 + 0.2 * len(names), sharex=True, sharey=True)
    for (each, metric), panel in zip(product(evaluations, metrics), axes.flat, strict=True):
        records = [probes_of(each)[name] for name in probes] + [each["baselines"][name] for name in baselines]
        panel.set_title(f"{short(each['name'], 40)}: {metric}", loc="left")
        style.dot_plot(panel, list(map(metric.of, records)), colours, chance_of(results))
    axes[0, 0].set(xlim=(2 * chance_of(results) - 1, 1), ylim=(len(names) - 0.5, -0.5))
    axes[0, 0].set_yticks(range(len(names)), [name[:40] for name in names])
    for metric, panel in zip(metrics, axes[-1], strict=True):
        panel.set_xlabel(f"{metric}, with its 95% interval")
    return axes


def plot_cross(results: Record) -> np.ndarray:
    (names, matrix), main = cross_matrix(results), metrics_of(results)[0]
    axes = panels(1, 1, 1.1 * len(names) + 1.4, 0.6 * len(names) + 0.5)
    style.heat_map(axes[0, 0], matrix, chance_of(results))
    axes[0, 0].set_xticks(range(len(names)), [short(name, 14) for name in names])
    axes[0, 0].set_yticks(range(len(names)), [short(name, 18) for name in names])
    axes[0, 0].set(xlabel="tested on", ylabel="trained on", title=f"{main.title}, with its 95% interval")
    return axes


def plot_signal_table(results: Record) -> np.ndarray:
    """Each signal's best layer and pool, which is chosen on training data alone."""
    columns, signals, metrics = sets_with_roles(results), results["signals"], deciding_metrics(results)
    axes = panels(len(metrics), 1, 1.08 * len(columns) + 1.7, 0.46 * len(signals) + 0.75)
    for metric, panel in zip(metrics, axes.flat, strict=True):
        cells = [[metric.of(signal["sets"][name]) for name, _ in columns] for signal in signals]
        style.heat_map(panel, cells, chance_of(results))
        panel.set_xticks(range(len(columns)), [f"{short(name, 15)}\n({role})" for name, role in columns], fontsize=8)
        panel.set_yticks(range(len(signals)), [f"{signal_name(s['signal'])}\n{placement(s)}".strip() for s in signals])
        panel.set_title(metric.title, loc="left", fontweight="bold")
    return axes


def plot_by_layer(results: Record) -> np.ndarray:
    rows = []
    for each in results["evaluations"]:
        for contest in contests(results, each, each):
            metric = contest.metric
            points = [(feature, metric.of(feature["sets"][each["name"]])) for feature in results["features"]]
            rows.append(LayerCurves(f"{short(each['name'])}\n{metric.title}", points, metric.of(contest.best).value))
    return plot_layers(rows, chance_of(results), "chance", results["selected"])


def plot_learning_curve(results: Record) -> np.ndarray:
    evaluations = _measured_sets(results)
    axes = panels(len(evaluations), len(deciding_metrics(results)), 3.6, 2.1, sharex=True, sharey=True)
    for each, line in zip(evaluations, axes, strict=True):
        counts = [point["problems"] for point in each["learning_curve"]]
        for panel, contest in zip(line, contests(results, each, each), strict=True):
            metric = contest.metric
            panel.set_title(f"{short(each['name'])}: {metric.title}", loc="left")
            if contest.score.value is None:
                explain(panel, relabelled(results, f"Undefined: {contest.score.reason}."))
                continue
            points = [(point["problems"], metric.of(point)) for point in each["learning_curve"]]
            style.error_line(panel, points, BLUE, "o", label=next(iter(probes_of(each))))
            panel.axhline(metric.of(contest.best).value, color=GREY, linewidth=1, linestyle="--", label="best baseline")
            panel.axhline(chance_of(results), **GUIDE)
            panel.set_xscale("log", base=2)
            panel.set_xticks(counts, list(map(str, counts)))
    for panel in axes[-1]:
        panel.set_xlabel("training problems")
    legend_below(axes)
    return axes


def plot_calibration(results: Record) -> np.ndarray:
    sets = [each for each in results["evaluations"] if each["calibration"]]
    axes = panels_in_rows(len(sets), 3.3, 3.2, sharey=True)
    for evaluation, panel in zip(sets, axes, strict=True):
        title = [short(evaluation["name"])]
        panel.set(xlim=(0, 1), ylim=(-0.04, 1.04), xlabel=relabelled(results, "predicted chance of being right"))
        panel.plot([0, 1], [0, 1], **GUIDE)
        for name, probe in probes_of(evaluation).items():
            if bins := probe["calibration"]:
                title.append(f"{name.split()[0]}: ECE {probe['ece']:.3f}, Brier {probe['brier']:.3f}")
                x, y, counts = np.transpose([(row["predicted"], row["observed"], row["traces"]) for row in bins])
                panel.plot(x, y, color=_colour(name), linewidth=1, label=name)
                sizes = 4 + 160 * np.sqrt(counts / counts.sum())
                panel.scatter(x, y, sizes, _colour(name), alpha=0.7, linewidths=0, clip_on=False)
        panel.set_title("\n".join(title))
    axes[0].set_ylabel(relabelled(results, "share that were right"))
    legend_below(axes)
    return axes


def plot_predictions(results: Record, folder: Path) -> np.ndarray:
    table, axes = read_predictions(folder), panels_in_rows(len(results["evaluations"]), 3.2, 3)
    for each, panel in zip(results["evaluations"], axes, strict=True):
        own = table[table["set"] == each["name"]].sample(frac=1, random_state=0).head(_MOST_POINTS)
        panel.scatter(own["label"], own["prediction"].astype(float), s=10, color=BLUE, alpha=0.4, linewidths=0)
        panel.axline((table["label"].mean(),) * 2, slope=1, **GUIDE)
        panel.set(title=short(each["name"]), xlabel="label", ylabel="prediction")
    return axes


def sets_with_curves(results: Record) -> list[Record]:
    """Those whose running score has an AUC at two lengths or more."""
    sets = results["live"]["partial"]["sets"]
    return [each for each in sets if sum(at["auc"] is not None for at in each["by_tokens"]) > 1]


def plot_by_tokens(results: Record) -> np.ndarray:
    sets = sets_with_curves(results)
    metrics = [auc for auc in AUCS if any(at[auc.name] is not None for each in sets for at in each["by_tokens"])]
    metrics.append(Metric("ece", lowest=0, label="ECE"))
    axes = panels(len(sets), len(metrics), 2.9, 2.1, sharex=True, sharey="col")
    for (each, metric), panel in zip(product(sets, metrics), axes.flat, strict=True):
        panel.set_title(f"{short(each['name'])}: {metric.title}", loc="left")
        points = [(at["tokens"], metric.of(at)) for at in each["by_tokens"]]
        known = [(tokens, found) for tokens, found in points if found.value is not None]
        if not known:
            explain(panel, f"Undefined: {each['reason'] or points[0][1].reason}.")
            continue
        style.error_line(panel, known, BLUE, "o")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(ScalarFormatter())
        if metric in AUCS:
            panel.axhline(chance_of(results), **GUIDE)
            panel.set_ylim(-0.04, 1.04)
            for tokens, found in known:
                if not found.ci:
                    panel.plot(tokens, found.value, "o", color="white", markersize=2.8)
    axes[0, -1].set_ylim(bottom=0)
    for panel in axes[-1]:
        panel.set_xlabel("tokens seen")
    return axes
