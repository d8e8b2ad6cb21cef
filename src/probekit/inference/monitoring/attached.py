"""Monitoring the user's own `model.generate`, which keeps its own key/value cache.

Hooks keep the values of the latest forward pass. A stopping criterion that never stops anything reads them:
transformers calls it once after each token is drawn.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from probekit.core.errors import ProbekitError
from probekit.engines.interface import Completion
from probekit.engines.projector import Projector, Source, last_tokens
from probekit.inference.monitoring.tracker import ScoreTracker
from probekit.models.backends import run_hooked
from probekit.models.logits import summarise_logits
from probekit.models.model import Model
from probekit.models.runners.attention import visible
from probekit.models.runners.cache import left_padded_positions
from probekit.models.runners.stock import CACHE_NAMES, StockRunner
from probekit.models.runners.stock_attention import StockCall, eager_function

OnPrompt = Callable[[list[int]], tuple[ScoreTracker, Callable[[Completion], None]]]  # its tracker, and a callback
_MONITORED = "probekit_monitored"
_UNSUPPORTED = ("inputs_embeds", "assistant_model", "prompt_lookup_num_tokens", "custom_generate", "pixel_values")


@contextmanager
def attached(network: Any, model: Model, projector: Projector, begin: OnPrompt) -> Iterator[None]:
    """`model` shares its weights with the user's `network`, which is restored when the block ends."""
    overridden, plain = vars(network).get("generate"), network.generate
    if hasattr(plain, _MONITORED):
        raise ProbekitError("This model is already inside a monitor's block. Use one at a time.")
    runner = model.runner
    if isinstance(runner, StockRunner):
        if projector.attention_layers and not runner.in_blocks:
            raise _unfollowed(model, "its attention cannot be observed")
        if not runner.decoding.cached:
            raise _unfollowed(model, "it has no cache that agrees with its forward pass")

    @wraps(plain)
    def generate(inputs: Any = None, generation_config: Any = None, *arguments: Any, **options: Any) -> Any:
        if arguments:
            raise ProbekitError("Inside a monitor's block, give `generate` its options by name.")
        call = _GenerateCall(network, model, projector, begin, generation_config, options)
        criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), call])
        return call.run(partial(plain, inputs, generation_config, **options | {"stopping_criteria": criteria}))

    setattr(generate, _MONITORED, True)
    network.generate = generate
    try:
        yield
    finally:
        del network.generate
        if overridden:
            network.generate = overridden


def _unfollowed(model: Model, cause: str) -> ProbekitError:
    return ProbekitError(f"The monitor cannot follow {model.name}'s own `generate`: {cause}. Use probekit.monitor.")


class _GenerateCall(StoppingCriteria):
    def __init__(
        self,
        network: Any,
        model: Model,
        projector: Projector,
        begin: OnPrompt,
        config: Any,
        options: dict[str, Any],
    ) -> None:
        def setting(name: str) -> Any:
            owners = (options.get(name), getattr(config, name, None), getattr(network.generation_config, name, None))
            return next((value for value in owners if value is not None), None)

        refused = [name for name in _UNSUPPORTED if setting(name) is not None]
        refused += [name for name in ("num_beams", "guidance_scale") if setting(name) not in (None, 1)]
        if refused:
            raise ProbekitError(f"The monitor follows plain sampling or greedy decoding of ids. Drop {refused[0]}.")
        self._network, self._model, self._projector, self._begin = network, model, projector, begin
        eos, pad = setting("eos_token_id"), setting("pad_token_id")
        self._ends = set() if eos is None else set(torch.as_tensor(eos).flatten().tolist())
        self._limits = setting("max_new_tokens"), setting("max_length")
        self._may_end_early = bool(options.get("stopping_criteria") or setting("stop_strings"))
        if self._may_end_early and self._ends and pad is not None:  # a row that one of these ends is then padded
            self._ends.add(int(pad))
        self._latest: dict[str, Any] = {}
        self._values, self._attention = dict[Source, Tensor](), dict[int, StockCall]()
        self._rows: list[tuple[ScoreTracker, Callable[[Completion], None], list[int]]] = []
        self._going: set[int] = set()
        self._width = 0

    def run(self, generate: Callable[[], Any]) -> Any:
        network, results = self._network, []

        def work() -> None:
            results.append(generate())
            if self._going:
                self._feed_last_tokens()

        with ExitStack() as handles:
            structure = self._model.structure
            handles.enter_context(network.register_forward_pre_hook(self._keep_inputs, with_kwargs=True))
            handles.enter_context(network.register_forward_hook(self._keep_output))
            handles.enter_context(network.get_submodule(structure.decoder).register_forward_hook(self._keep_states))
            for layer in self._projector.attention_layers:
                module = network.get_submodule(structure.attention_path(layer))
                handles.enter_context(_observing_attention(module, partial(self._keep_attention, layer)))
            run_hooked(network, structure, work, self._projector.hooks(self._keep_values))
        return results[0]

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        latest = self._latest
        if not self._rows:
            self._start(input_ids[:, :-1])
        elif input_ids.shape[1] != self._width + 1:
            raise ProbekitError("The monitor needs `generate` to draw one token at a time. Use plain decoding.")
        self._width, self._drawn = input_ids.shape[1], input_ids[:, -1]
        self._update_trackers(self._drawn.tolist())
        self._topk = summarise_logits(latest["logits"][:, -1].float(), self._drawn)[0]
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def _keep_inputs(self, _: object, __: object, options: dict[str, Any]) -> None:
        self._latest["inputs"] = options

    def _keep_output(self, _: object, __: object, output: Any) -> None:
        self._latest.update(logits=output.logits, past={name: output[name] for name in CACHE_NAMES if name in output})

    def _keep_values(self, source: Source, values: Tensor) -> None:
        self._values[source] = last_tokens(values, len(self._latest["inputs"]["input_ids"]), 1)

    def _keep_attention(
        self, layer: int, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> None:
        mask = attention_mask

        def allowed(_: Tensor, keys: int) -> Tensor:
            if isinstance(mask, Tensor) and mask.ndim == 4:
                return mask[:, :1, -1:, :keys] if mask.dtype == torch.bool else mask[:, :1, -1:, :keys] == 0
            positions = self._positions[:, -keys:].to(key.device)  # the kernel needs no mask, or applies its own
            seen = visible(positions[:, -1:], positions[:, None], options.get("sliding_window"))
            return (seen & (positions >= 0)[:, None])[:, None]

        self._attention[layer] = StockCall(layer, query[:, :, -1:].clone(), key, value, module, options, allowed)

    def _keep_states(self, _: object, __: object, output: Any) -> None:
        if not self._rows:
            self._latest["states"] = output.last_hidden_state[:, -2:][:, 0].clone()

    def _start(self, prompts: Tensor) -> None:
        latest = self._latest
        caches, mask = list(latest["past"].values()), latest["inputs"].get("attention_mask")
        if not caches or not all(isinstance(cache, DynamicCache) for cache in caches) or isinstance(mask, dict):
            raise ProbekitError("The monitor needs the default cache. Drop cache_implementation and use_cache=False.")
        mask = torch.ones_like(prompts) if mask is None else mask.long()
        runner = self._model.runner
        if not mask.all() and isinstance(runner, StockRunner) and runner.decoding.rows != "padded":
            raise ProbekitError(f"{self._model.name} is not right with padding. Give it prompts of equal length.")
        if (mask.diff(dim=1) < 0).any():
            raise ProbekitError('The prompts must be padded on the left. Set tokenizer.padding_side = "left".')
        self._lengths, self._padding, self._prompt_width = mask.sum(1), (1 - mask).sum(1), prompts.shape[1]
        rows = zip(prompts.tolist(), self._lengths.tolist(), strict=True)
        self._rows = [(*self._begin(ids[-length:]), []) for ids, length in rows]
        self._going = set(range(len(prompts)))
        self._topk = summarise_logits(self._model.logits(latest.pop("states")), prompts[:, -1])[0]

    def _update_trackers(self, drawn: list[int] | None) -> None:
        """Give each tracker the projected values of the token that has just gone in."""
        self._positions = left_padded_positions(self._width - (drawn is not None), self._padding)
        for call in self._attention.values():
            self._values |= self._projector.read_attention(call, 1, self._positions, self._lengths)
        projected = self._projector.read(self._values, self._topk).cpu().numpy()
        for row in sorted(self._going):
            tracker, end, tokens = self._rows[row]
            finished = drawn is None or drawn[row] in self._ends
            if drawn and not finished:
                tokens.append(drawn[row])
            tracker.take(tokens, projected[row : row + 1], finished)
            if finished:
                self._going.remove(row)
                end(tracker.annotate(Completion(tokens, "length" if drawn is None and self._at_limit() else "stop")))

    def _at_limit(self) -> bool:
        new, total = self._limits
        reached = self._width - self._prompt_width >= new if new else self._width >= (total or 0)
        return reached or not self._may_end_early

    @torch.no_grad()
    def _feed_last_tokens(self) -> None:
        """One more step, on a copy of the cache, which the user may go on with."""
        inputs = self._latest["inputs"] | {"input_ids": self._drawn[:, None]}
        for name, past in self._latest["past"].items():
            # Plain layers replace their tensors, and the others write in place.
            plain = (layer for layer in past.layers if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer))
            inputs[name] = copy.deepcopy(past, {id(layer): copy.copy(layer) for layer in plain})
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if mask is not None:
            inputs["attention_mask"] = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
        if positions is not None:
            inputs["position_ids"] = positions[..., -1:] + 1
        self._network(**{name: value for name, value in inputs.items() if not name.endswith("token_type_ids")})
        self._update_trackers(None)


@contextmanager
def _observing_attention(module: Any, observe: Callable[..., None]) -> Iterator[None]:
    """One layer gets a config of its own, whose attention function calls `observe` and then the usual one."""
    config = module.config
    usual = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager_function(module))
    module.config = copy.deepcopy(config)
    module.config._attn_implementation = _MONITORED
    module.config.observing = observe, usual, config
    try:
        yield
    finally:
        module.config = config


def _observed_attention(module: Any, *arguments: Any, **options: Any) -> Any:
    observed = module.config
    observe, attend, module.config = observed.observing  # flash attention reads its own name from the config
    observe(module, *arguments, **options)
    try:
        return attend(module, *arguments, **options)
    finally:
        module.config = observed


AttentionInterface.register(_MONITORED, _observed_attention)
