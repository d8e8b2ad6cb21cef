"""Whether a probe may be used on a model."""

from pathlib import Path

from probekit.core.console import warn
from probekit.core.errors import ProbekitError, differences
from probekit.core.results import LIVE_PROBE
from probekit.data.problems import Problem
from probekit.models.extensions import definitions
from probekit.models.model import Model
from probekit.probing.saved import Probe, load_probe


def load_live_probe(path: Path, of_correctness: bool = True) -> Probe:
    probe = load_probe(path)
    if probe.label and of_correctness:
        raise ProbekitError(f"{path} predicts {probe.label['column']}, and this needs a probe of correctness.")
    if probe.signal == "ig":
        other = path.parent / LIVE_PROBE
        remedy = f"Use --probe {other}, the best that can" if other.is_dir() else "Train one on another signal"
        raise ProbekitError(
            f"{path} reads Integrated Gradients, which need backward passes, so it cannot run live. {remedy}; "
            "or apply this one to finished traces with `probekit score`."
        )
    if probe.running is None:
        warn(
            f"{path} was fitted to whole traces alone, so its scores on unfinished ones are not calibrated. "
            "Extract the topk signal or the steps pool too, and run `probekit probe` again."
        )
    return probe


def is_training(problem: Problem, probe: Probe | None) -> bool:
    return probe is not None and probe.was_trained_on(problem.question)


def require_same_setup(probe: Probe, model: Model) -> None:
    """All that can be told before the weights load."""
    recipe = probe.recipe
    if recipe["tokenizer"] != model.tokenizer_fingerprint or recipe["layers"] != model.layers:
        raise _another_model(probe, model, "its tokenizer or its number of layers differs")
    if "config" in recipe and (changed := differences(recipe["config"], model.checkpoint.behaviour)):
        raise _another_model(probe, model, f"its config differs: {changed}")
    if any(recipe.get(name) != definition for name, definition in definitions([probe.signal]).items()):
        raise ProbekitError(f"The probe was trained on another definition of {probe.signal}. Register that one.")
    if recipe["dtype"] != model.dtype_name:
        warn(f"the probe was trained on {recipe['dtype']} values, and {model.name} runs in {model.dtype_name}.")


def require_same_weights(probe: Probe, model: Model, fingerprint: str) -> None:
    if probe.recipe["weights"] != fingerprint:
        raise _another_model(probe, model, "its weights differ")


def _another_model(probe: Probe, model: Model, how: str) -> ProbekitError:
    return ProbekitError(
        f"The probe was trained on another model, {probe.recipe['model']}, than {model.name}: {how}. "
        "Give that model, or train a probe on this one."
    )
