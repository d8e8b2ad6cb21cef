"""The figures of `probe`, but for those by layer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.ticker import ScalarFormatter

from probekit.core.stats.intervals import Interval
from probekit.core.stats.results import aucs_of
from probekit.probes.analysis.results import Geometry, ProbeResults
from probekit.probes.results import PartialSet
from probekit.reports import style
from probekit.reports.probe_tables import table_columns
from probekit.reports.style import BLUE, GREY, GUIDE, OUTCOMES, explain, legend_below, panels, panels_in_rows, short
from probekit.reports.verdicts import (
    AUC_NAMES,
    SINGLE,
    STACKED,
    against_best,
    auc_names,
    baseline_name,
    measured_baselines,
    probes_of,
    relabelled,
)
from probekit.reports.wording import placement, signal_name

_PROBE_COLOURS = {SINGLE: BLUE, STACKED: style.RED}
_METHODS = ("t-SNE", "UMAP")
_Embed = Callable[[np.ndarray, int], dict[str, np.ndarray]]  # from points and a seed to coordinates, by method


def plot_signal_table(results: ProbeResults) -> np.ndarray:
    """The AUC of each signal's best layer and pool, which is chosen on training data alone."""
    columns, signals = table_columns(results), results["signals"]
    axes = panels(len(auc_names(results)), 1, 1.08 * len(columns) + 1.7, 0.46 * len(signals) + 0.75)
    for kind, panel in enumerate(axes[:, 0]):
        style.heat_map(panel, [[aucs_of(signal["sets"][name])[kind] for name, _ in columns] for signal in signals], 0.5)
        panel.set_xticks(range(len(columns)), [f"{short(name, 15)}\n({role})" for name, role in columns], fontsize=8)
        panel.set_yticks(range(len(signals)), [f"{signal_name(s['signal'])}\n{placement(s)}".strip() for s in signals])
        panel.set_title(AUC_NAMES[kind], loc="left", fontweight="bold")
    return axes


def plot_baselines(results: ProbeResults) -> np.ndarray:
    evaluations = results["evaluations"]
    probes, baselines, kinds = list(probes_of(evaluations[0]))[::-1], measured_baselines(results), auc_names(results)
    names = [*probes, *map(baseline_name, baselines)]
    colours = [*map(_PROBE_COLOURS.__getitem__, probes), *[GREY] * len(baselines)]
    axes = panels(len(evaluations), len(kinds), 4.2, 0.45 + 0.2 * len(names), sharex=True, sharey=True)
    for evaluation, line in zip(evaluations, axes, strict=True):
        rows = [*map(probes_of(evaluation).__getitem__, probes), *map(evaluation["baselines"].__getitem__, baselines)]
        for kind, panel, *aucs in zip(kinds, line, *map(aucs_of, rows), strict=False):
            panel.set_title(f"{short(evaluation['name'], 40)}: {kind[0].lower()}{kind[1:]}", loc="left")
            style.dot_plot(panel, aucs, colours, 0.5)
    axes[0, 0].set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    axes[0, 0].set_yticks(range(len(names)), [name[:40] for name in names])
    for panel in axes[-1]:
        panel.set_xlabel("AUC, with its 95% interval")
    return axes


def plot_learning_curve(results: ProbeResults) -> np.ndarray:
    evaluations = results["evaluations"]
    axes = panels(len(evaluations), len(auc_names(results)), 3.6, 2.1, sharex=True, sharey=True)
    for evaluation, line in zip(evaluations, axes, strict=True):
        curve = {point["problems"]: aucs_of(point) for point in evaluation["learning_curve"]}
        for kind, (panel, best) in enumerate(zip(line, against_best(probes_of(evaluation)[SINGLE]), strict=False)):
            panel.set_title(f"{short(evaluation['name'])}: {AUC_NAMES[kind]}", loc="left")
            if best.probe.value is None:
                explain(panel, relabelled(results, f"Undefined: {best.probe.reason}."))
                continue
            style.error_line(panel, [(count, aucs[kind]) for count, aucs in curve.items()], BLUE, "o", label=SINGLE)
            panel.axhline(best.baseline.value, color=GREY, linewidth=1, linestyle="--", label="best baseline")
            panel.axhline(0.5, **GUIDE)
            panel.set_xscale("log", base=2)
            panel.set_xticks(list(curve), list(map(str, curve)))
    for panel in axes[-1]:
        panel.set_xlabel("training problems")
    legend_below(axes)
    return axes


def plot_calibration(results: ProbeResults) -> np.ndarray:
    axes = panels_in_rows(len(results["evaluations"]), 3.3, 3.2, sharey=True)
    for evaluation, panel in zip(results["evaluations"], axes, strict=True):
        title = [short(evaluation["name"])]
        panel.set(xlim=(0, 1), ylim=(0, 1), xlabel=relabelled(results, "predicted chance of being right"))
        for name, probe in probes_of(evaluation).items():
            if not (bins := probe["calibration"]):
                continue
            title.append(f"{name.split()[0]}: ECE {probe['ece']:.3f}, Brier {probe['brier']:.3f}")
            points, colour = [(row["predicted"], row["observed"]) for row in bins], _PROBE_COLOURS[name]
            panel.plot(*np.transpose(points), "o-", color=colour, markersize=4, clip_on=False, label=name)
            for row, point in zip(bins, points, strict=True):
                offset = (-7, 4) if name == SINGLE else (8, -9 if row["observed"] > 0.06 else 2)
                panel.annotate(row["traces"], point, offset, textcoords="offset points", ha="center", size=7, c=colour)
        panel.set_title("\n".join(title))
        if len(title) > 1:
            panel.plot([0, 1], [0, 1], **GUIDE)
        else:
            explain(panel, f"Undefined: {evaluation['reason']}.")
    axes[0].set_ylabel(relabelled(results, "share that were right"))
    legend_below(axes)
    return axes


def plot_by_tokens(sets: Sequence[PartialSet]) -> np.ndarray:
    axes = panels(len(sets), 3, 2.9, 2.1, sharex=True, sharey="col")
    for each, line in zip(sets, axes, strict=True):
        rows = {row["tokens"]: (*aucs_of(row), Interval(row["ece"])) for row in each["by_tokens"]}
        for column, (title, panel) in enumerate(zip((*AUC_NAMES, "ECE"), line, strict=True)):
            panel.set_title(f"{short(each['name'])}: {title}", loc="left")
            points = [(tokens, row[column]) for tokens, row in rows.items()]
            if not (known := [(tokens, found) for tokens, found in points if found.value is not None]):
                explain(panel, f"Undefined: {each['reason'] or points[0][1].reason}.")
                continue
            style.error_line(panel, known, BLUE, "o")
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter(ScalarFormatter())
            if title != "ECE":
                panel.axhline(0.5, **GUIDE)
                panel.set_ylim(-0.04, 1.04)
                few = [(tokens, found.value) for tokens, found in known if not found.ci]
                panel.plot(*zip(*few, strict=True), "o", color="white", markersize=2.8)
    axes[0, 2].set_ylim(bottom=0)
    for panel in axes[-1]:
        panel.set_xlabel("tokens seen")
    return axes


def plot_geometry(results: ProbeResults, arrays: Mapping[str, np.ndarray], embed: _Embed, selected: bool) -> np.ndarray:
    """A column for each view and a row for each method; a lone view has its methods side by side."""
    views = {index: view for index, view in enumerate(results["geometry"]) if view["selected"] == selected}
    axes = panels(1, 2, 3.4, 3.5).T if len(views) == 1 else panels(2, len(views), 2.7, 2.8)
    for (index, view), column in zip(views.items(), axes.T, strict=True):
        points = {} if view["reason"] else embed(arrays[f"geometry.{index}.points"], results["options"]["seed"])
        for method, panel in zip(_METHODS, column, strict=True):
            panel.set(xticks=[], yticks=[], xlabel=method)
            panel.spines[:].set(visible=True, color="#cccccc")
            if not points:
                explain(panel, relabelled(results, f"Not drawn: {view['reason']}."))
                continue
            correct = arrays[f"geometry.{index}.correct"]
            sides = {"right": correct, "wrong": ~correct}
            for outcome in sorted(OUTCOMES, key=lambda name: -sides[name].sum()):  # the rarer class goes on top
                (colour, marker), label = OUTCOMES[outcome], relabelled(results, outcome)
                x, y = points[method][sides[outcome]].T
                panel.scatter(x, y, s=16, color=colour, marker=marker, alpha=0.75, linewidths=0, label=label)
        if len(views) == 1:
            column[0].figure.suptitle(_geometry_title(view, ", "), fontsize=9.5)
        else:
            column[0].set_title(_geometry_title(view, "\n"), fontsize=8.5)
    legend_below(axes)
    return axes


def _geometry_title(view: Geometry, separator: str) -> str:
    title = separator.join([signal_name(view["signal"]), placement(view) or "no layer or pool"])
    if view["reason"]:
        return title
    return (
        f"{title}\nneighbour AUC {view['neighbour_auc']:.2f}, p = {view['p_value']:.3f}"
        f"{separator}null {view['null_mean']:.2f} ({view['null']})"
    )
