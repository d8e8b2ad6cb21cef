"""The signals through other tools, each as leanly as its documented interface allows.

Every peer gets length-sorted, right-padded batches with no mask, pools inside its hooks, and keeps its results
in memory. They compute only the mean pool and the top-k values, which is less than probekit does.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import DEVICE, DTYPE
from benchmarks.workloads import peer_model
from probekit.models.cpu import use_onednn

Pairs = Sequence[tuple[list[int], list[int]]]
Outputs = dict[str, Tensor]  # "mlp" and "attention": [layer, trace, column] means; "topk": [trace, 20] means


class Batch:
    def __init__(self, pairs: Pairs) -> None:
        self.spans = [(len(prompt), len(prompt) + len(response)) for prompt, response in pairs]
        rows = [torch.tensor(prompt + response) for prompt, response in pairs]
        self.ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(DEVICE)
        self.kept = self.ids.shape[1] - min(start for start, _ in self.spans) + 1  # for `logits_to_keep`
        self.found: dict[str, list[Tensor]] = {"mlp": [], "attention": []}

    def pool_mlp(self, output: Tensor) -> None:
        self.found["mlp"].append(
            torch.stack([row[a:b].float().mean(0) for row, (a, b) in zip(output, self.spans, strict=True)])
        )

    def pool_attention(self, weights: Tensor) -> None:
        entropies = [
            torch.special.entr(matrix[:, sorted({*range(a, b, 32), b - 1})].float()).sum(-1).mean(-1)
            for matrix, (a, b) in zip(weights, self.spans, strict=True)
        ]
        self.found["attention"].append(torch.stack(entropies))

    def finish(self, last: Tensor, head: Callable[[Tensor], Tensor] = lambda logits: logits) -> Outputs:
        """From the logits, or from the final states and the output head."""
        shift, tops = self.ids.shape[1] - last.shape[1] + 1, []
        for row, (a, b) in zip(last, self.spans, strict=True):
            blocks = (head(states) for states in row[a - shift : b - shift].split(256 if row.is_cpu else 1024))
            pieces = (piece for logits in blocks for piece in logits.split(16 if row.is_cpu else 1024))
            tops.append(torch.cat([piece.float().log_softmax(-1).topk(20).values for piece in pieces]).mean(0))
        return {name: torch.stack(layers) for name, layers in self.found.items() if layers} | {
            "topk": torch.stack(tops)
        }


def in_batches(step: Callable[[Batch], Outputs]) -> Callable[[Pairs, int], Outputs]:
    @torch.inference_mode()
    def run(pairs: Pairs, size: int) -> Outputs:
        order = sorted(range(len(pairs)), key=lambda index: sum(map(len, pairs[index])))
        results = [step(Batch([pairs[index] for index in order[i : i + size]])) for i in range(0, len(order), size)]
        back = torch.tensor(order).argsort()
        return {name: torch.cat([each[name] for each in results], dim=-2).cpu()[..., back, :] for name in results[0]}

    return run


def bare_forward(model: Any) -> Callable[[Pairs, int], Outputs]:
    """Logits for the response tokens alone, in slices that are thrown away: the least that any tool must do."""

    def step(batch: Batch) -> Outputs:
        hidden = model.model(batch.ids, use_cache=False).last_hidden_state
        states = torch.cat([row[a - 1 : b - 1] for row, (a, b) in zip(hidden, batch.spans, strict=True)])
        for piece in states.split(256 if states.is_cpu else 1024):
            model.lm_head(piece)
        return {}

    return in_batches(step)


def plain_hooks(folder: str, attention: bool = False, sliced: bool = False) -> Callable[[Pairs, int], Outputs]:
    return hooks_on(peer_model(folder, "eager" if attention else "sdpa"), attention, sliced)


def hooks_on(model: Any, attention: bool = False, sliced: bool = False) -> Callable[[Pairs, int], Outputs]:
    """`sliced` borrows an idea of probekit's: it runs the output head by hand, on a few response tokens at a time."""

    def step(batch: Batch) -> Outputs:
        with ExitStack() as hooks:
            for block in model.model.layers:
                hooks.enter_context(block.mlp.register_forward_hook(lambda _, __, output: batch.pool_mlp(output)))
                if attention:
                    hook = block.self_attn.register_forward_hook(lambda _, __, output: batch.pool_attention(output[1]))
                    hooks.enter_context(hook)
            if sliced:
                return batch.finish(model.model(batch.ids, use_cache=False).last_hidden_state, model.lm_head)
            return batch.finish(model(batch.ids, use_cache=False, logits_to_keep=batch.kept).logits)

    return in_batches(step)


def with_nnsight(folder: str, attention: bool = False) -> Callable[[Pairs, int], Outputs]:
    from nnsight import NNsight

    model = NNsight(peer_model(folder, "eager" if attention else "sdpa"))

    def step(batch: Batch) -> Outputs:
        results = []
        with model.trace(batch.ids, use_cache=False, logits_to_keep=batch.kept):
            for block in model.model.layers:
                if attention:
                    batch.pool_attention(block.self_attn.output[1])
                batch.pool_mlp(block.mlp.output)
            results.append(batch.finish(model.lm_head.output))
        return results[0]

    return in_batches(step)


def with_transformer_lens(folder: str, attention: bool = False) -> Callable[[Pairs, int], Outputs]:
    """It always runs eager attention, and always makes every position's logits."""
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(
        folder, hf_model=peer_model(folder, "eager"), device=DEVICE, dtype=DTYPE
    )

    def step(batch: Batch) -> Outputs:
        hooks: list[Any] = []
        for layer in range(bridge.cfg.n_layers):
            hooks.append((f"blocks.{layer}.mlp.hook_out", lambda output, hook: batch.pool_mlp(output)))
            if attention:
                hooks.append((f"blocks.{layer}.attn.hook_pattern", lambda output, hook: batch.pool_attention(output)))
        return batch.finish(bridge.run_with_hooks(batch.ids, fwd_hooks=hooks, use_cache=False))

    return in_batches(step)


class Lmprobe:
    """Its cache takes text, and stores the top-k logits and the mean residual stream, in place of the MLP's."""

    def __init__(self, folder: str) -> None:
        from lmprobe import UnifiedCache
        from lmprobe.cache import set_cache_backend

        self._forget_folder = set_cache_backend
        self._cache = UnifiedCache(
            folder,
            layers="all",
            pooling="mean",
            compute_perplexity=False,
            device=DEVICE.type,
            dtype=str(DTYPE).removeprefix("torch."),
            cache_logits=True,
            logit_top_k=20,
            logit_positions="all",
        )
        use_onednn(self._cache.model)

    def __call__(self, texts: list[str], size: int, read_first: bool = False) -> Tensor | None:
        with tempfile.TemporaryDirectory() as os.environ["LMPROBE_CACHE_DIR"]:
            self._forget_folder(None)
            self._cache.batch_size = size
            if self._cache.warmup(sorted(texts, key=len)).logits_cached:
                raise SystemExit("lmprobe reused its cache, so its time would mean nothing.")
            return self._cache.get_logits(texts[:1]).values[0] if read_first else None
