"""What extracting some traces will cost, from their lengths and the model's config."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import ATTENTION_STATISTICS, ATTENTION_STRIDE, IG_BINS, MOST_STEPS, TOP_K
from probekit.models.model import Model
from probekit.models.runtime.workers import Workers, capacity
from probekit.models.signals.ig import input_bytes, offloads
from probekit.store.layout import Plan
from probekit.store.precision import SHARE, is_rounded
from probekit.store.writer import PART_BYTES, part_traces

_BACKWARD_BLOCKS = 2.5  # of `block_bytes`: one block's activations, their gradients, and the path
_TRACE_BYTES = 170  # in the tables of traces and labels
_ARRAY_BYTES = 1300  # an array's own description
_CHUNK_BYTES = 20  # its checksum and index entry


@dataclass
class Workload:
    """The traces that one plan is to be run on."""

    plan: Plan
    ig_target: str
    longest: int = 0
    prefix: int = 0  # the longest that prompts share
    totals: Counter[str] = field(default_factory=Counter)

    def add(self, prompt: int, response: int, text_bytes: int | None = None, steps: int = MOST_STEPS) -> None:
        queries = -(-response // ATTENTION_STRIDE) + (response > 1 and (response - 1) % ATTENTION_STRIDE > 0)
        self.longest = max(self.longest, prompt + response)
        self.totals.update(
            traces=1,
            prompt=prompt,
            response=response,
            queries=queries,
            rows=(queries + 1) * (prompt + response),
            steps=steps,
            text=4 * (prompt + response) if text_bytes is None else text_bytes,
            explained=prompt + (min(response, 16) if self.ig_target == "first" else response),
        )

    def disk(self, model: Model, compressed: bool = True) -> int:
        totals, sizes = self.totals, model.sizes
        widths = {"topk": TOP_K + 2, "ig": 2 * IG_BINS, "neurons": sizes.neurons}
        widths["attention"] = sizes.heads * len(ATTENTION_STATISTICS)
        values, arrays, chunks = totals["prompt"] + totals["response"], 2, 0
        for signal, grid in self.plan.items():
            rows = {"steps": totals["steps"], "tokens": totals["queries" if signal == "attention" else "response"]}
            share = SHARE if compressed and is_rounded(signal, model.dtype_name) else 1
            for pool in grid.pools:
                count = int(share * widths.get(signal, sizes.hidden)) * rows.get(pool or "", totals["traces"])
                values += len(grid.layers) * (sizes.heads * totals["rows"] if pool == "rows" else count)
            arrays += len(grid.pools) - len(grid.vector_pools) + bool(grid.vector_pools)
            chunks += len(grid.pools) * len(grid.layers)
        if "topk" in self.plan and "tokens" in self.plan["topk"].pools:
            values, arrays = values + (TOP_K + 1) * totals["response"], arrays + 2
        if "ig" in self.plan:
            values, arrays = values + totals["explained"] + 3 * totals["traces"], arrays + 2
        parts = -(-totals["traces"] // part_traces(totals["traces"]))
        overhead = parts * (arrays * _ARRAY_BYTES + chunks * _CHUNK_BYTES) + totals["traces"] * _TRACE_BYTES
        return 4 * values + totals["text"] + overhead

    def working(self, model: Model, batch_tokens: int) -> int:
        tokens = min(self.totals["prompt"] + self.totals["response"], max(self.longest, batch_tokens))
        forward = tokens * model.sizes.block_bytes + self.prefix * model.sizes.cache_bytes
        head = min(tokens, model.head_tokens) * model.config.vocab_size * 4 * (3 if model.asynchronous else 1)
        if "ig" not in self.plan:
            return forward + head
        # The backward pass keeps all of every block for a few tokens, or only each block's input for many.
        kept = min(batch_tokens, model.backward_tokens) * model.layers * model.sizes.block_bytes
        length = self._explained
        inputs = 0 if offloads(model, length) else input_bytes(model, length)
        return head + max(forward, kept, inputs + int(length * _BACKWARD_BLOCKS * model.sizes.block_bytes))

    def pinned(self, model: Model, batch_tokens: int) -> int:
        """Host memory that a GPU copies into: two batches' values, and inputs that wait. torch rounds each up."""
        if not model.asynchronous:
            return 0
        share = min(1, 2 * max(self.longest, batch_tokens) / (self.totals["prompt"] + self.totals["response"]))
        waiting = "ig" in self.plan and offloads(model, self._explained)
        return 2 * (int(share * self.disk(model, compressed=False)) + waiting * input_bytes(model, self._explained))

    @property
    def _explained(self) -> int:
        return self.longest if self.ig_target == "answer" else self.totals["explained"] // self.totals["traces"]


def estimate_extraction(workers: Workers, workloads: list[Workload], batch_tokens: int | None) -> ResourceEstimate:
    return replace(workers.ask(partial(_estimate, workloads, batch_tokens)), workers=workers.count)


def _estimate(workloads: list[Workload], batch_tokens: int | None, model: Model) -> ResourceEstimate:
    batch_tokens = batch_tokens or model.batch_tokens
    workloads = [workload for workload in workloads if workload.totals]
    sizes = [(workload.totals["traces"], workload.disk(model, compressed=False)) for workload in workloads]
    parts = [min(disk * min(1, part_traces(count) / count), PART_BYTES + disk / count) for count, disk in sizes]
    pinned = max((workload.pinned(model, batch_tokens) for workload in workloads), default=0)
    return ResourceEstimate(
        capacity(model),
        disk=sum(workload.disk(model) for workload in workloads),
        weights=model.weight_bytes,
        working=max((workload.working(model, batch_tokens) for workload in workloads), default=0),
        least_working=max((workload.working(model, 1) for workload in workloads), default=0),
        host=pinned + int(4 * max(parts, default=0)),  # one part filling; another gathered, stacked and encoded
    )
