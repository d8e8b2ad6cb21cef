"""The page of `probe` and `run`."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from probekit.core.files import read_if_current
from probekit.reports import viewer
from probekit.reports.confidence import confidence_figures
from probekit.reports.page import Figures, Finding, Measurement, Page, Tables, measurement
from probekit.reports.study import figures, metrics, tables, verdicts
from probekit.reports.study.finding import study_finding
from probekit.reports.study.geometry import plot_geometry
from probekit.reports.study.metrics import Record
from probekit.reports.viewer import TraceViewer, error_viewer
from probekit.store.results import VIEWER


class ProbePage(Page[Record]):
    """Any section whose key the results lack is left out."""

    template = Path(__file__).with_name("probe.html")
    helpers = (metrics, tables, verdicts, viewer)
    slow_figures = ("geometry_selected", "geometry_by_signal")

    def finding(self) -> Finding:
        return study_finding(self.results)

    def tables(self) -> Tables:
        results, found = self.results, Tables(evaluations=[], baselines=[], features=[], stacked=[])
        for each in results["evaluations"]:
            name, calibration = each["name"], ("ece", "brier") if "calibration" in each else ()
            found["evaluations"].append(measurement(each, *calibration, set=name))
            found["baselines"] += [measurement(row, set=name, baseline=key) for key, row in each["baselines"].items()]
            if "stacked" in each:
                found["stacked"].append(measurement(each["stacked"], *calibration, set=name, baseline=None))
                for key, row in each["stacked"]["baselines"].items():
                    leads = {f"{metric.prefix}difference": metric.lead(row) for metric in metrics.AUCS}
                    found["stacked"].append(Measurement({"set": name, "baseline": key}, leads))
        for each in results["features"]:
            feature = {key: each[key] for key in ("signal", "layer", "pool")}
            found["features"] += [measurement(row, set=name, **feature) for name, row in each["sets"].items()]
        if "target" in results:
            del found["stacked"]
        cross = [measurement(each, train=each["train"], test=each["test"]) for each in results.get("cross", ())]
        return found | {"cross": cross}

    def figures(self) -> Figures:
        results, live = self.results, self.results.get("live")
        plots: dict[str, tuple[Callable[[Record], np.ndarray], object]] = {  # with what each one needs
            "baselines": (figures.plot_baselines, True),
            "cross": (figures.plot_cross, "cross" in results),
            "learning_curve": (figures.plot_learning_curve, "learning_curve" in results["evaluations"][0]),
            "signal_by_set": (figures.plot_signal_table, "signals" in results),
            self.by_layer: (figures.plot_by_layer, True),
            "calibration": (figures.plot_calibration, results["evaluations"][0].get("calibration")),
            "predictions": (partial(figures.plot_predictions, folder=self.folder), results.get("target") == "number"),
            "by_tokens_seen": (
                figures.plot_by_tokens,
                live and figures.sets_with_curves(results) and metrics.has_replies(results),
            ),
            "geometry_selected": (partial(plot_geometry, folder=self.folder, selected=True), results.get("geometry")),
            "geometry_by_signal": (partial(plot_geometry, folder=self.folder, selected=False), results.get("geometry")),
        }
        drawn: Figures = {name: partial(plot, results) if known else None for name, (plot, known) in plots.items()}
        return drawn | confidence_figures(results.get("confidence", {}).get("sets", []))

    def relabelled(self, text: str) -> str:
        return metrics.relabelled(self.results, text)

    @property
    def by_layer(self) -> str:
        """The name of that figure."""
        return "by_layer" if "target" in self.results else "auc_by_layer"

    @cached_property
    def stored_viewer(self) -> Record:
        return read_if_current(self.folder / VIEWER, inputs=self.results["inputs"]) or {}

    @cached_property
    def viewer(self) -> TraceViewer:
        return error_viewer(self.results, self.stored_viewer)
