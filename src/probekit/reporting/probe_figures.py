"""Figures of the selected probes: by signal and set, against the baselines, and their calibration."""

import numpy as np

from probekit.analysis.results import ProbeResults
from probekit.reporting.probe_tables import table_columns
from probekit.reporting.style import BLUE, GREY, GUIDE, explain, panels, panels_in_rows, short
from probekit.reporting.wording import AUC_NAMES, BASELINE_NAMES, bracketed, number, placement, relabelled, signal_name
from probekit.stats.results import aucs_of


def plot_signal_table(results: ProbeResults) -> np.ndarray:
    """The AUC of each signal's best layer and pool, which is chosen on training data alone."""
    columns, signals = table_columns(results), results["signals"]
    axes = panels(len(AUC_NAMES), 1, 1.08 * len(columns) + 1.7, 0.46 * len(signals) + 0.75)
    for kind, panel in enumerate(axes[:, 0]):
        cells = np.array([[aucs_of(signal["sets"][name])[kind] for name, _ in columns] for signal in signals])
        values = np.array([[cell.value for cell in row] for row in cells], dtype=float)
        panel.imshow(values, cmap="RdBu", vmin=-0.25, vmax=1.25, aspect="auto")
        for (row, column), cell in np.ndenumerate(cells):
            text, colour = bracketed(cell).replace(" [", "\n["), GREY if cell.value is None else "black"
            panel.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
        panel.set_xticks(range(len(columns)), [f"{short(name, 15)}\n({role})" for name, role in columns], fontsize=8)
        panel.set_yticks(range(len(signals)), [f"{signal_name(s['signal'])}\n{placement(s)}".strip() for s in signals])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
        panel.set_title(AUC_NAMES[kind], loc="left", fontweight="bold")
    return axes


def plot_baselines(results: ProbeResults) -> np.ndarray:
    evaluations = results["evaluations"]
    axes = panels(len(evaluations), len(AUC_NAMES), 3.9, 1.85, sharex=True, sharey=True)
    for evaluation, line in zip(evaluations, axes, strict=True):
        predictors = [aucs_of(evaluation), *(aucs_of(evaluation["baselines"][name]) for name in BASELINE_NAMES)]
        for kind, panel, *aucs in zip(AUC_NAMES, line, *predictors, strict=True):
            panel.set_title(f"{evaluation['name']}: {kind[0].lower()}{kind[1:]}", loc="left")
            if all(auc.value is None for auc in aucs):
                explain(panel, f"Undefined: {aucs[0].reason}.")
                continue
            panel.axvline(0.5, **GUIDE)
            for place, auc in enumerate(aucs):
                colour = GREY if place else BLUE
                if auc.ci:
                    panel.plot(auc.ci, [place, place], color=colour)
                if auc.value is not None:
                    panel.plot(auc.value, place, "o", color=colour, clip_on=False)
                panel.text(1.03, place, number(auc.value), va="center", fontsize=8, color=colour)
    axes[0, 0].set(xlim=(0, 1), ylim=(len(BASELINE_NAMES) + 0.5, -0.5))
    axes[0, 0].set_yticks(range(len(BASELINE_NAMES) + 1), ["probe", *BASELINE_NAMES.values()])
    for panel in axes[-1]:
        panel.set_xlabel("AUC, with its 95% interval")
    return axes


def plot_calibration(results: ProbeResults) -> np.ndarray:
    axes = panels_in_rows(len(results["evaluations"]), 2.9, 2.7, sharey=True)
    for evaluation, panel in zip(results["evaluations"], axes, strict=True):
        bins, name = evaluation["calibration"], short(evaluation["name"])
        panel.set(xlim=(0, 1), ylim=(0, 1), xlabel=relabelled(results, "predicted chance of being right"), title=name)
        if not bins:
            explain(panel, f"Undefined: {evaluation['reason']}.")
            continue
        panel.set_title(f"{name}\nECE {evaluation['ece']:.3f}, Brier score {evaluation['brier']:.3f}")
        panel.plot([0, 1], [0, 1], **GUIDE)
        points = [(row["predicted"], row["observed"]) for row in bins]
        panel.plot(*np.transpose(points), "o-", color=BLUE, markersize=4, clip_on=False)
        for row, point in zip(bins, points, strict=True):
            offset = (-6, -11 if row["observed"] > 0.9 else 5)
            panel.annotate(
                row["traces"], point, offset, textcoords="offset points", ha="center", fontsize=7, color=GREY
            )
    axes[0].set_ylabel(relabelled(results, "share that were right"))
    return axes
