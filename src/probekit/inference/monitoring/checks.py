"""Using a probe as it was trained: its prompt, sampling and dtype by default, and no others without `--transfer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.data.options import PromptOptions
from probekit.data.problems import Problem
from probekit.data.prompts import PLACEHOLDER, system_message
from probekit.engines.interface import Sampling
from probekit.engines.options import ReplyOptions, SamplingOptions
from probekit.engines.requests import OPTIONAL_SETTINGS, GenerationConfig
from probekit.inference.monitoring.options import ProbeSamplingOptions
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.models.extraction.prompts import PROMPT_SETTINGS, VARIED, Settings, escaped
from probekit.models.fingerprints import chat_template_setting
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.modes import ThinkingMode
from probekit.models.options import ModelOptions
from probekit.models.signals.registry import signal_named
from probekit.probes.saved import Probe, load_probe
from probekit.probes.targets.binary import Binary
from probekit.probes.transfer import TRANSCRIPTS, Conditions, Difference, differences_from_training, require_transfer
from probekit.store.results import LIVE_PROBE
from probekit.store.settings import differences

_REUSED = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "system", "prompt_template", *OPTIONAL_SETTINGS)
_SHAPE_THINKING = ("temperature", "top_p", "top_k", "thinking_budget")
_ADD_RUNNING = "For a running score, extract the topk signal or the steps pool too, and run `probekit probe` again."


def load_live_probe(
    source: Path | Probe,
    transfer: bool = False,
    needs: Literal["correctness", "two classes", "exit"] | None = "correctness",
) -> Probe:
    """`needs` is what it must be a probe of."""
    probe = replace(load_probe(source), transfer=transfer)
    path = probe.folder
    if needs == "exit" and not probe.guarantee:
        raise ProbekitError(
            f"--stop think needs an exit probe, and {path} gives {probe.meaning}. Train one with "
            "`probekit run --early-exit`, and give --probe DIR/exit-probe."
        )
    if needs == "correctness":
        require_whole_traces(probe)
    if (needs == "correctness" and probe.label) or (needs == "two classes" and probe.target is not Binary):
        raise ProbekitError(
            f"{path} gives {probe.meaning}, and this needs a probe of {needs}. "
            "Train one, or use this one with `score`, `monitor` or `steer`."
        )
    offline = [each.signal for each in probe.features if not signal_named(each.signal, probe.recipe).is_live]
    if offline:
        other = path.parent / LIVE_PROBE
        remedy = f"Use --probe {other}, the best that can" if other.is_dir() else "Train one on another signal"
        raise ProbekitError(
            f"{path} reads {offline[0]}, which needs the whole response, so it cannot run live. {remedy}; "
            "or apply this one to finished traces with `probekit score`."
        )
    if TRANSCRIPTS in probe.recipe:
        difference = Difference("prompt", "one reply at a time, where training had whole transcripts")
        say(*require_transfer([difference], "This call", transfer, "Give finished ones to `probekit score`"))
    if probe.running is None and probe.unit == "trace" and not probe.attends:
        say(f"{path} scores finished responses only." + (f" {_ADD_RUNNING}" if probe.target is Binary else ""))
    return probe


def require_whole_traces(probe: Probe) -> None:
    if probe.guarantee:
        raise ProbekitError(
            f"{probe.folder} is an exit probe, which scores the steps of the thinking. Give it with --stop think to "
            "`generate`, `monitor`, `solve` or `serve`; here, give a probe of whole traces."
        )
    if probe.unit != "trace":
        raise ProbekitError(
            f"{probe.folder} scores each {probe.unit}. Give it to `score`, `monitor` or `serve`; here, give a probe of "
            "whole traces."
        )


def exit_rule(probe: Probe, sampling: Sampling, note: Callable[[str], None] = say) -> EarlyStop:
    """The rule `think`, for an exit probe. Its guarantee holds only for the sampling of its traces."""
    guarantee = probe.guarantee
    assert guarantee
    if guarantee.threshold is None:
        raise ProbekitError(
            f"{probe.folder} has no threshold that keeps to {guarantee}. Train it on more problems, or tolerate "
            "more risk."
        )
    if changed := sampling_changes(probe, sampling):
        difference = Difference("sampling", f"other sampling ({changed})")
        for sentence in require_transfer([difference], "This call", probe.transfer, "Sample as for its traces"):
            note(sentence)
    promise = f"It was calibrated for {guarantee}" if probe.transfer else f"That has {guarantee}"
    score = f"{guarantee.threshold:.4g}" + ", from the probe and a forced answer's confidence" * bool(probe.combination)
    say(f"Thinking stops at a score of {score}. {promise}, on problems like those of its training.")
    return EarlyStop("think", guarantee.threshold)


def sampling_changes(probe: Probe, sampling: Sampling) -> str:
    """From the nearest way in which the probe's traces were sampled, if any is known.

    A larger token limit is one only if it would have let a calibration trace go on.
    """
    was_limited = bool(probe.guarantee and probe.guarantee.cut_off)

    def changes(trained: Settings) -> list[str]:
        is_longer = was_limited and sampling.max_new_tokens > (trained.get("max_new_tokens") or sampling.max_new_tokens)
        names = [*_SHAPE_THINKING, *["max_new_tokens"] * is_longer]
        pairs = ((name, getattr(sampling, name), trained.get(name)) for name in names)
        return [
            f"--{name.replace('_', '-')} is {new}, where training had {old}" for name, new, old in pairs if new != old
        ]

    nearest: list[str] = min((changes(each) for each in probe.sampling if "temperature" in each), key=len, default=[])
    return "; ".join(nearest)


def require_running_score(probe: Probe, user: str) -> None:
    if probe.running is None:
        raise ProbekitError(
            f"{user} needs a running score, and {probe.folder} is not calibrated on unfinished responses. "
            + ("Give the stacked-probe beside it, from stores with topk." if probe.attends else _ADD_RUNNING)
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


def prefer_set_systems(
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
        prompts = [settings if replaced or not text else settings | {"system": escaped(text)} for text in systems]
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
    return known | {"dtype": model.dtype_name} | model.checkpoint.config_settings


def _rendered(tokenizer: Any, settings: Settings) -> str | None:
    if "prompt_template" not in settings or VARIED in settings.values():
        return None
    try:
        return prompting_of(settings).request(tokenizer, PLACEHOLDER)[0]
    except ProbekitError:
        return None


def _require_readable(probe: Probe, model: Model) -> None:
    """What not even `--transfer` can get past."""
    for name in {feature.signal for feature in probe.features}:
        defined = signal_named(name, probe.recipe).settings()
        if differences(probe.recipe, defined, defined):
            raise ProbekitError(f"The probe was trained on another definition of {name}. Register that one.")
    if not probe.transfer or not differences(probe.recipe, _recipe(model), ["layers", "config", "tokenizer"]):
        return
    for projection in probe.projections:
        (name, layer, _), width = projection.feature, len(projection.centre)
        signal = signal_named(name, probe.recipe)
        if layer not in signal.layers(model) or signal.width(model) not in (width, None):
            raise ProbekitError(
                f"The probe reads {width} values of {name} at layer {layer}, which {model.name} does not have. "
                "Train a probe on this model."
            )
