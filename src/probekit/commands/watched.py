"""What `monitor` and `solve` share: their model, and sampling as the probe's traces were sampled."""

from typing import Any

from probekit.commands.options import GenerateOptions
from probekit.commands.options.live import WatchOptions
from probekit.core.console import say, warn
from probekit.data.prompts import Templates
from probekit.generation.interface import Sampling
from probekit.generation.modes import ThinkingMode
from probekit.generation.requests import GenerationConfig
from probekit.models.loaded import from_loaded_model
from probekit.models.model import Model
from probekit.monitoring.checks import require_same_setup
from probekit.probing.saved import Probe

_REUSED = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "system", "prompt_template")


def watched_model(options: WatchOptions, probe: Probe | None) -> Model:
    if isinstance(options.model, str):
        model = Model(options.model, options.revision, options.device, options.dtype)
    else:
        model = from_loaded_model(options.model, options.tokenizer, options.device, options.dtype, "hooks")
    if probe:
        require_same_setup(probe, model)
    return model


def asking_like(probe: Probe | None, options: WatchOptions, samples: int) -> GenerationConfig:
    """Each setting is the user's, or else that of the probe's traces, or else `generate`'s default."""
    recorded = [{name: each[name] for name in _REUSED if name in each} for each in (probe.sampling if probe else ())]
    given = {name: value for name in _REUSED if (value := getattr(options, name)) is not None}
    reused = {name: value for name, value in next(iter(recorded), {}).items() if name not in given}
    if any(each.get(name) != value for each in recorded for name, value in reused.items() if name != "seed"):
        warn("the probe's traces were sampled in several ways. The first is used.")
    if shown := [f"{name} {value!r}" for name, value in reused.items() if value is not None]:
        say(f"Sampling as for the probe's traces: {', '.join(shown)}.")
    settings: dict[str, Any] = {name: getattr(GenerateOptions, name) for name in _REUSED} | reused | given
    sampling = Sampling(*(settings[name] for name in _REUSED[:4]))
    mode = ThinkingMode.of(options.thinking, options.priority, Templates(options.templates))
    if not mode.name and probe and probe.sampling and (trained := probe.sampling[0]).get("thinking"):
        mode = ThinkingMode(trained["thinking"], trained["thinking_text"])
        say(f"Thinking as in the probe's traces: {mode.name}.")
    return GenerationConfig(sampling, samples, settings["seed"], settings["system"], settings["prompt_template"], mode)
