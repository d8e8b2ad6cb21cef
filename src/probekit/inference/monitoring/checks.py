"""Using a probe as it was trained: its prompt, sampling and dtype by default, and no others without `--transfer`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from probekit.core.console import say
from probekit.core.errors import ProbekitError, differences
from probekit.core.results import LIVE_PROBE
from probekit.core.vocabulary import ATTENTION_STATISTICS
from probekit.data.options import PromptOptions
from probekit.data.problems import Problem
from probekit.data.prompts import PLACEHOLDER, system_message
from probekit.engines.interface import Sampling
from probekit.engines.options import ReplyOptions, SamplingOptions
from probekit.engines.requests import OPTIONAL_SETTINGS, GenerationConfig
from probekit.inference.monitoring.options import ProbeSamplingOptions
from probekit.models.extraction.prompts import PROMPT_SETTINGS, VARIED, Settings, chat_template_setting, escaped
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.modes import ThinkingMode
from probekit.models.options import ModelOptions
from probekit.models.signals.registry import signal_named
from probekit.probes.saved import Probe, features_of, load_probe
from probekit.probes.transfer import Conditions, Difference, differences_from_training, require_transfer

_REUSED = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "system", "prompt_template", *OPTIONAL_SETTINGS)
_ADD_RUNNING = "For a running score, extract the topk signal or the steps pool too, and run `probekit probe` again."


def load_live_probe(source: Path | Probe, of_correctness: bool = True, transfer: bool = False) -> Probe:
    probe = replace(load_probe(source), transfer=transfer)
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
        say(f"{path} scores finished responses only. {_ADD_RUNNING}")
    return probe


def require_running_score(probe: Probe, user: str) -> None:
    if probe.running is None:
        raise ProbekitError(
            f"{user} needs a running score, and {probe.folder} is not calibrated on unfinished responses. "
            f"{_ADD_RUNNING}"
        )


def loading_like(probe: Probe | None, options: ModelOptions) -> ModelOptions:
    """`auto` is the probe's dtype. A loaded model keeps its own."""
    if probe and options.dtype == "auto" and not options.is_loaded:
        return replace(options, dtype=probe.recipe["dtype"])
    return options


def open_probed_model(options: ModelOptions, probe: Probe | None) -> Model:
    model = open_model(loading_like(probe, options))
    if probe:
        require_as_trained(probe, model)
    return model


def trained_settings(probe: Probe | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Of the ways in which the probe's traces were made, the first that agrees best with the options given."""
    asked = {name: given[name] for name in PROMPT_SETTINGS if given.get(name) is not None}

    def distance(settings: Settings) -> tuple[bool, int]:
        return "system" not in settings, sum(settings.get(name) != value for name, value in asked.items())

    recorded = probe.sampling if probe else []
    varied = {name for each in recorded for name, value in each.items() if value == VARIED}
    tags = next(({"thinking_tags": each["thinking_tags"]} for each in recorded if "thinking_tags" in each), {})
    chosen = tags | dict(min(recorded, key=distance, default={}))
    return {name: value for name, value in chosen.items() if name not in varied}


def generation_like(probe: Probe | None, options: ProbeSamplingOptions, samples: int) -> GenerationConfig:
    """Each setting is the user's, or else that of the probe's traces, or else `generate`'s default."""
    given = {name: value for name, value in options.keywords().items() if value is not None}
    trained = trained_settings(probe, given)
    reused = {name: trained[name] for name in _REUSED if name not in given and trained.get(name) is not None}
    if reused:
        say(f"Sampling as for the probe's traces: {', '.join(f'{name} {value!r}' for name, value in reused.items())}.")
    chosen = reused | given | {"samples": samples}
    generation = GenerationConfig.of(SamplingOptions.of(chosen), ReplyOptions.of(chosen))
    if not generation.mode.name and trained.get("thinking"):
        say(f"Thinking as in the probe's traces: {trained['thinking']}.")
        return replace(generation, mode=replace(prompting_of(trained).mode, tags=generation.mode.tags))
    return generation


def keeping_own_systems(
    generation: GenerationConfig, options: PromptOptions, problems: Iterable[Problem]
) -> GenerationConfig:
    """Only the user's `--system` takes the place of a set's own system messages, and never the probe's."""
    if options.system is None and any(system_message(problem.extra) for problem in problems):
        return replace(generation, system=None)
    return generation


def prompting_of(settings: Settings) -> GenerationConfig:
    """It builds the prompts of these settings, and is not for sampling."""
    mode = ThinkingMode(settings.get("thinking"), settings.get("thinking_text"), (*settings.get("thinking_tags", ()),))
    template, prefill = settings.get("prompt_template", PLACEHOLDER), settings.get("prefill") or ""
    return GenerationConfig(Sampling(1), 1, 0, settings.get("system"), template, mode, prefill)


def prompt_settings(generation: GenerationConfig, tokenizer: Any) -> dict[str, Any]:
    """The reverse of `prompting_of`."""
    mode = generation.mode
    values = generation.system, generation.template, mode.name, mode.text, generation.prefill
    tags = {"thinking_tags": list(mode.tags)} if mode.tags else {}
    return dict(zip(PROMPT_SETTINGS, values, strict=True)) | tags | chat_template_setting(tokenizer)


def prompt_differences(probe: Probe, tokenizer: Any, prompts: Sequence[Settings]) -> list[Difference]:
    return differences_from_training(probe.conditions, Conditions({}, prompts), partial(_rendered, tokenizer))


def require_as_trained(
    probe: Probe, model: Model, generation: GenerationConfig | None = None, problems: Iterable[Problem] = ()
) -> list[str]:
    """All that can be told before the weights load. Under `--transfer`, it gives a sentence for each difference."""
    _require_readable(probe, model)
    found = differences_from_training(probe.conditions, Conditions(_recipe(model)))
    if generation:
        settings = prompt_settings(generation, model.tokenizer)
        systems = dict.fromkeys(map(system_message, (problem.extra for problem in problems)))
        replaced = generation.system is not None
        prompts = [settings if replaced or not own else settings | {"system": escaped(own)} for own in systems]
        found += prompt_differences(probe, model.tokenizer, prompts or [settings])
    return require_transfer(found, "This call", probe.transfer)


def require_same_weights(probe: Probe, model: Model, weights: Mapping[str, Any]) -> list[str]:
    found = differences_from_training(probe.conditions, Conditions({"model": model.name, **weights}))
    return require_transfer(found, "This call", probe.transfer)


def require_same_model(recipe: Mapping[str, Any], model: Model) -> None:
    """For explaining a store's traces, which no other model can do."""
    for difference in differences_from_training(Conditions(recipe), Conditions(_recipe(model))):
        if difference.kind == "model":
            raise ProbekitError(f"--model is {difference.text}. Give the model of the training stores.")


def _recipe(model: Model) -> dict[str, Any]:
    known = {"model": model.name, "layers": model.layers, "tokenizer": model.tokenizer_fingerprint}
    return known | {"dtype": model.dtype_name} | model.checkpoint.behaviour.settings("config")


def _rendered(tokenizer: Any, settings: Settings) -> str | None:
    if "prompt_template" not in settings or VARIED in settings.values():
        return None
    try:
        return prompting_of(settings).request(tokenizer, PLACEHOLDER)[0]
    except ProbekitError:
        return None


def _require_readable(probe: Probe, model: Model) -> None:
    """What not even `--transfer` can get past."""
    for signal in {feature.signal for feature in features_of(probe)}:
        if differences(probe.recipe, own := signal_named(signal, probe.recipe).settings(), own):
            raise ProbekitError(f"The probe was trained on another definition of {signal}. Register that one.")
    if not probe.transfer or not differences(probe.recipe, _recipe(model), ["layers", "config", "tokenizer"]):
        return
    sizes = model.sizes
    widths = {"mlp": sizes.hidden, "residual": sizes.hidden, "neurons": sizes.neurons}
    widths["attention"] = sizes.heads * len(ATTENTION_STATISTICS)
    heads = [(each.signal, each.layer, len(each.weight)) for each in (probe, probe.running) if each]
    heads += [(*each.feature[:2], len(each.weight)) for each in (probe.stack.members if probe.stack else ())]
    for signal, layer, width in heads:
        if signal in widths and (layer not in model.structure.layers_with(signal) or widths[signal] != width):
            raise ProbekitError(
                f"The probe reads {width} values of {signal} at layer {layer}, which {model.name} does not have. "
                "Train a probe on this model."
            )
