"""The stopping rules that `solve` calibrated, with the settings under which their thresholds hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.core.results import SAMPLES, read_results
from probekit.core.vocabulary import CONFIDENCE_STRATEGIES
from probekit.data.trace_files import read_traces
from probekit.generation.requests import GenerationConfig
from probekit.grading.options import GRADERS
from probekit.monitoring.generator import probe_settings
from probekit.probing.saved import Probe


@dataclass(frozen=True)
class CalibratedRule:
    name: str
    threshold: float
    risk: float
    strategy: str
    grader: str  # that reads the answers
    generation: GenerationConfig


def load_rules(folders: Iterable[Path], probe: Probe) -> dict[str, CalibratedRule]:
    rules: dict[str, CalibratedRule] = {}
    for folder in folders:
        for rule in _rules_in(folder, probe):
            if rules.setdefault(rule.name, rule) is not rule:
                raise ProbekitError(
                    f"Two folders of --thresholds calibrate {rule.name}. Leave one out, such as {folder}."
                )
            samples = rule.generation.samples
            say(f"A request may ask for {rule.name}: {rule.strategy} of {samples}, at a risk of {rule.risk:g}.")
    return rules


def _rules_in(folder: Path, probe: Probe) -> list[CalibratedRule]:
    results = read_results(folder) if (folder / "results.json").is_file() else {}
    if not results.get("rules"):
        raise ProbekitError(f"{folder} holds no calibrated rule. Give the --out of `probekit solve --risk`.")
    options = results["options"]
    if not (
        samples := folder / SAMPLES / ("calibration.jsonl" if options["calibration"] else "problems.jsonl")
    ).exists():
        raise ProbekitError(f"{samples} is missing, and it tells which probe was calibrated. Copy the whole folder.")
    stored, own = next(read_traces(samples)).extra["sampling"], probe_settings(probe)
    if any(stored.get(name, value) != value for name, value in own.items()):
        raise ProbekitError(f"{folder} was not calibrated with this probe. Run `solve` with it, or serve that one.")
    if options["strategy"] in CONFIDENCE_STRATEGIES:
        raise ProbekitError(
            f"{folder} votes by confidence, which `serve` does not. Run `solve` with another --strategy."
        )
    grader = options["grader"] if options["grader"] in GRADERS else "auto"
    generation, rules = GenerationConfig.from_record(options["sampling"]), []
    for rule in results["rules"]:
        if rule["name"] == "think":
            warn(f"the rule think, in {folder}, cannot be served.")
        elif rule["threshold"] is None:
            warn(f"{folder} has no threshold for {rule['name']}: {rule['calibration']['reason']}.")
        else:
            settings = options["risk"], options["strategy"], grader, generation
            rules.append(CalibratedRule(rule["name"], rule["threshold"], *settings))
    if not rules:
        raise ProbekitError(f"{folder} has no threshold to serve. Calibrate on more problems, or tolerate more risk.")
    return rules
