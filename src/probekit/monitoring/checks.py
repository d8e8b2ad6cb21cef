"""Whether a probe may be used on a model, and sampling as its traces were sampled."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.console import say, warn
from probekit.core.digests import Identity
from probekit.core.errors import ProbekitError, differences
from probekit.core.results import LIVE_PROBE
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.generation.options import ReplyOptions, SamplingOptions
from probekit.generation.requests import OPTIONAL_SETTINGS, GenerationConfig
from probekit.models.extensions import definitions
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.monitoring.options import ProbeSamplingOptions
from probekit.probing.saved import Probe, features_of, load_probe

_REUSED = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "system", "prompt_template", *OPTIONAL_SETTINGS)


def load_live_probe(source: Path | Probe, of_correctness: bool = True) -> Probe:
    probe = load_probe(source)
    path = probe.folder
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


def open_probed_model(options: ModelOptions, probe: Probe | None) -> Model:
    model = open_model(options)
    if probe:
        require_same_setup(probe, model)
    return model


def generation_like(probe: Probe | None, options: ProbeSamplingOptions, samples: int) -> GenerationConfig:
    """Each setting is the user's, or else that of the probe's traces, or else `generate`'s default."""
    if probe and any(PLAIN_TEXT in each for each in probe.sampling):
        warn("the probe was trained on plain texts, and replies in a chat may look quite different to it.")
    recorded = [{name: each[name] for name in _REUSED if name in each} for each in (probe.sampling if probe else ())]
    given = {name: value for name, value in options.keywords().items() if value is not None}
    reused = {name: value for name, value in next(iter(recorded), {}).items() if name not in given}
    if any(each.get(name) != value for each in recorded for name, value in reused.items() if name != "seed"):
        warn("the probe's traces were sampled in several ways. The first is used.")
    reused = {name: value for name, value in reused.items() if value is not None}
    if reused:
        say(f"Sampling as for the probe's traces: {', '.join(f'{name} {value!r}' for name, value in reused.items())}.")
    chosen = reused | given | {"samples": samples}
    generation = GenerationConfig.of(SamplingOptions.of(chosen), ReplyOptions.of(chosen))
    if not generation.mode.name and probe and probe.sampling and (trained := probe.sampling[0]).get("thinking"):
        say(f"Thinking as in the probe's traces: {trained['thinking']}.")
        return replace(
            generation, mode=replace(generation.mode, name=trained["thinking"], text=trained["thinking_text"])
        )
    return generation


def require_same_model(recipe: Mapping[str, Any], model: Model) -> None:
    """As far as that can be told before the weights load."""
    if recipe["tokenizer"] != model.tokenizer_fingerprint or recipe["layers"] != model.layers:
        raise _another_model(recipe, model, "its tokenizer or its number of layers differs")
    if "config" in recipe and (
        changed := differences(recipe, model.checkpoint.behaviour.settings("config"), ["config"])
    ):
        raise _another_model(recipe, model, f"its config differs: {changed.removeprefix('in config, ')}")


def require_same_setup(probe: Probe, model: Model) -> None:
    require_same_model(recipe := probe.recipe, model)
    for signal in {feature.signal for feature in features_of(probe)}:
        if differences(recipe, own := definitions([signal]), own):
            raise ProbekitError(f"The probe was trained on another definition of {signal}. Register that one.")
    if recipe["dtype"] != model.dtype_name:
        warn(f"the probe was trained on {recipe['dtype']} values, and {model.name} runs in {model.dtype_name}.")


def require_same_weights(probe: Probe, model: Model, weights: Identity[str]) -> None:
    if differences(probe.recipe, weights.settings("weights"), ["weights"]):
        raise _another_model(probe.recipe, model, "its weights differ")


def _another_model(recipe: Mapping[str, Any], model: Model, how: str) -> ProbekitError:
    return ProbekitError(
        f"The probe was trained on another model, {recipe['model']}, than {model.name}: {how}. "
        "Give that model, or train a probe on this one."
    )
