"""Figures of the selected probes: by signal and set, against the baselines, and their calibration."""

import numpy as np

from probekit.reporting.style import BLUE, GREY, explain, panels, panels_in_rows, short
from probekit.reporting.wording import BASELINE_NAMES, KINDS, Figures, number, placement, relabelled, signal_name


def table_columns(results: Figures) -> list[tuple[str, str]]:
    """Each set's name and role. A lone training set is the in-distribution one, and is not repeated."""
    pooled, *tests = results["evaluations"]
    apart = results["training_sets"] if len(results["training_sets"]) > 1 else []
    return [(each["name"], "train") for each in (pooled, *apart)] + [(each["name"], "test") for each in tests]


def plot_signal_table(results: Figures) -> np.ndarray:
    """The AUC of each signal's best layer and pool, which is chosen on training data alone."""
    columns, signals = table_columns(results), results["signals"]
    axes = panels(len(KINDS), 1, 1.08 * len(columns) + 1.7, 0.46 * len(signals) + 0.75)
    for (prefix, kind), panel in zip(KINDS.items(), axes[:, 0], strict=True):
        cells = [[signal["sets"][name] for name, _ in columns] for signal in signals]
        values = np.array([[cell[f"{prefix}auc"] for cell in row] for row in cells], dtype=float)
        panel.imshow(values, cmap="RdBu", vmin=-0.25, vmax=1.25, aspect="auto")
        for row, column in np.ndindex(values.shape):
            value, interval = (cells[row][column][f"{prefix}auc{end}"] for end in ("", "_ci"))
            text = number(value, interval).replace(" [", "\n[")
            panel.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                fontsize=8,
                color=GREY if value is None else "black",
            )
        panel.set_xticks(range(len(columns)), [f"{short(name, 15)}\n({role})" for name, role in columns], fontsize=8)
        panel.set_yticks(range(len(signals)), [f"{signal_name(s['signal'])}\n{placement(s)}".strip() for s in signals])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
        panel.set_title(kind, loc="left", fontweight="bold")
    return axes


def plot_baselines(results: Figures) -> np.ndarray:
    evaluations = results["evaluations"]
    axes = panels(len(evaluations), len(KINDS), 3.9, 1.85, sharex=True, sharey=True)
    for evaluation, line in zip(evaluations, axes, strict=True):
        for (prefix, kind), panel in zip(KINDS.items(), line, strict=True):
            panel.set_title(f"{evaluation['name']}: {kind[0].lower()}{kind[1:]}", loc="left")
            predictors = [evaluation, *(evaluation["baselines"][name] for name in BASELINE_NAMES)]
            if all(figures[f"{prefix}auc"] is None for figures in predictors):
                explain(panel, f"Undefined: {evaluation[f'{prefix}reason']}.")
                continue
            panel.axvline(0.5, color=GREY, linewidth=0.8, linestyle=":")
            for place, figures in enumerate(predictors):
                value, interval, colour = (
                    figures[f"{prefix}auc"],
                    figures[f"{prefix}auc_ci"],
                    GREY if place else BLUE,
                )
                if interval:
                    panel.plot(interval, [place, place], color=colour)
                if value is not None:
                    panel.plot(value, place, "o", color=colour, clip_on=False)
                panel.text(1.03, place, number(value), va="center", fontsize=8, color=colour)
    axes[0, 0].set(xlim=(0, 1), ylim=(len(BASELINE_NAMES) + 0.5, -0.5))
    axes[0, 0].set_yticks(range(len(BASELINE_NAMES) + 1), ["probe", *BASELINE_NAMES.values()])
    for panel in axes[-1]:
        panel.set_xlabel("AUC, with its 95% interval")
    return axes


def plot_calibration(results: Figures) -> np.ndarray:
    axes = panels_in_rows(len(results["evaluations"]), 2.9, 2.7, sharey=True)
    for evaluation, panel in zip(results["evaluations"], axes, strict=True):
        bins = evaluation["calibration"]
        error = (
            "" if evaluation["ece"] is None else f"\nECE {evaluation['ece']:.3f}, Brier score {evaluation['brier']:.3f}"
        )
        panel.set(
            xlim=(0, 1),
            ylim=(0, 1),
            xlabel=relabelled(results, "predicted chance of being right"),
            title=short(evaluation["name"]) + error,
        )
        if not bins:
            explain(panel, f"Undefined: {evaluation['reason']}.")
            continue
        panel.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle=":")
        panel.plot(
            [row["predicted"] for row in bins],
            [row["observed"] for row in bins],
            "o-",
            color=BLUE,
            markersize=4,
            clip_on=False,
        )
        for row in bins:
            offset = (-6, -11 if row["observed"] > 0.9 else 5)
            panel.annotate(
                row["traces"],
                (row["predicted"], row["observed"]),
                offset,
                textcoords="offset points",
                ha="center",
                fontsize=7,
                color=GREY,
            )
    axes[0].set_ylabel(relabelled(results, "share that were right"))
    return axes
