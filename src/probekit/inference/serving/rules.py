"""The stopping rules that `solve` calibrated, with the settings under which their thresholds hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import CONFIDENCE_STRATEGIES
from probekit.data.grading.options import GRADERS
from probekit.data.trace_files import read_traces
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.requests import GenerationConfig, sampling_settings
from probekit.inference.monitoring.checks import require_as_trained, require_running_score
from probekit.inference.monitoring.observer import probe_settings
from probekit.models.model import Model
from probekit.probes.saved import Probe
from probekit.store.results import SAMPLES, read_results
from probekit.store.settings import differences


@dataclass(frozen=True)
class CalibratedRule:
    name: str
    threshold: float
    risk: float
    strategy: str
    grader: str  # that reads the answers
    generation: GenerationConfig
    folder: Path
    settings: Mapping[str, Any]  # that its calibration samples record


def load_rules(folders: Iterable[Path], probe: Probe, model: Model) -> dict[str, CalibratedRule]:
    rules: dict[str, CalibratedRule] = {}
    for folder in folders:
        for rule in _rules_in(folder, probe, model):
            if rules.setdefault(rule.name, rule) is not rule:
                raise ProbekitError(
                    f"Two folders of --thresholds calibrate {rule.name}. Leave one out, such as {folder}."
                )
            samples = rule.generation.samples
            say(f"A request may ask for {rule.name}: {rule.strategy} of {samples}, at a risk of {rule.risk:g}.")
    return rules


def require_calibrated_weights(rules: Iterable[CalibratedRule], weights: Mapping[str, Any]) -> None:
    for rule in rules:
        _require_same(rule.folder, rule.settings, weights)


def _require_same(folder: Path, stored: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    """`--transfer` does not lift this, since a threshold is nothing but its guarantee."""
    changed = differences(stored, present, [name for name in present if stored.get(name) is not None])
    if changed:
        raise ProbekitError(f"{folder} was calibrated in another way: {changed}. Run `solve` as this server runs.")


def _require_same_prompts(folder: Path, samples: Path, generation: GenerationConfig, model: Model) -> None:
    for trace in read_traces(samples):
        if trace.extra.get("sample"):  # the other samples of a problem share its prompt
            continue
        if list(generation.request(model.tokenizer, trace.question)[1].prompt_ids) != trace.prompt_token_ids:
            raise ProbekitError(
                f"{folder} was calibrated on other prompts than this server would build, such as that of {trace.id}. "
                "Run `solve` with this model's chat template, on problems with no system messages of their own."
            )


def _rules_in(folder: Path, probe: Probe, model: Model) -> list[CalibratedRule]:
    results = read_results(folder) if (folder / "results.json").is_file() else {}
    if not results.get("rules"):
        raise ProbekitError(f"{folder} holds no calibrated rule. Give the --out of `probekit solve --risk`.")
    options = results["options"]
    if options.get("stop") == "think":
        raise ProbekitError(f"{folder} has no threshold to serve. For `think`, give an exit probe and --stop think.")
    samples = folder / SAMPLES / ("calibration.jsonl" if options["calibration"] else "problems.jsonl")
    if not samples.exists():
        raise ProbekitError(f"{samples} is missing, and it tells which probe was calibrated. Copy the whole folder.")
    stored, present = next(read_traces(samples)).extra["sampling"], probe_settings(probe)
    if differences(stored, present, [name for name in present if name in stored or name == "probe"]):
        raise ProbekitError(f"{folder} was not calibrated with this probe. Run `solve` with it, or serve that one.")
    if options["strategy"] in CONFIDENCE_STRATEGIES:
        raise ProbekitError(
            f"{folder} votes by confidence, which `serve` does not. Run `solve` with another --strategy."
        )
    grader = options["grader"] if options["grader"] in GRADERS else "auto"
    generation, rules = TypeAdapter(GenerationConfig).validate_python(options["sampling"]), []
    require_as_trained(probe, model, generation)
    _require_same(folder, stored, sampling_settings(LocalEngine(model), generation))
    _require_same_prompts(folder, samples, generation, model)
    for rule in results["rules"]:
        if rule["threshold"] is None:
            warn(f"{folder} has no threshold for {rule['name']}: {rule['calibration']['reason']}.")
        else:
            if rule["name"] == "abandon":
                require_running_score(probe, f"The rule abandon, in {folder},")
            settings = options["risk"], options["strategy"], grader, generation, folder, stored
            rules.append(CalibratedRule(rule["name"], rule["threshold"], *settings))
    if not rules:
        raise ProbekitError(f"{folder} has no threshold to serve. Calibrate on more problems, or tolerate more risk.")
    return rules
