"""Grouping traces into batches by a budget of tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from probekit.core.errors import ProbekitError
from probekit.data.traces import Trace
from probekit.models.runners.prefixes import Prefix
from probekit.store.layout import Entry

_WINDOW_BATCHES = 64  # traces are sorted within a window, so memory does not grow with their number


class BatchItem(NamedTuple):
    """What planning needs to know of a trace."""

    entry: Entry
    prompt: int  # equal for traces with the same prompt
    text_bytes: int
    steps: int
    own_tokens: int  # after that prompt. In a transcript, the turns of others are among them
    prefix: Prefix = Prefix()  # what its prompt shares with many others

    @property
    def tokens(self) -> int:
        return self.entry.prompt_tokens + self.entry.response_tokens


def batches(items: Iterable[BatchItem], budget: int, packed: bool) -> Iterator[list[BatchItem]]:
    """Batches of at most `budget` tokens, or of one longer trace."""
    window: list[BatchItem] = []
    tokens, fill = 0, _fill_packed if packed else _fill_padded
    for item in items:
        window.append(item)
        tokens += item.tokens
        if tokens >= _WINDOW_BATCHES * budget:
            yield from fill(window, budget)
            window, tokens = [], 0
    yield from fill(window, budget)


def _fill_padded(items: list[BatchItem], budget: int) -> Iterator[list[BatchItem]]:
    """Traces of like length stay together, since padding costs as much as a token."""
    batch: list[BatchItem] = []
    for item in sorted(items, key=lambda item: -item.tokens):
        padded = (len(batch) + 1) * batch[0].tokens if batch else 0
        if padded > budget or (padded > budget / 8 and item.tokens < 0.9 * batch[0].tokens):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def _fill_packed(items: list[BatchItem], budget: int) -> Iterator[list[BatchItem]]:
    """Samples of a prompt stay together, and share its tokens. A batch has one prefix, which is read beforehand."""
    groups: dict[Prefix, dict[int, list[BatchItem]]] = defaultdict(lambda: defaultdict(list))
    for item in sorted(items, key=lambda item: -item.tokens):  # a lack of memory then shows at once
        groups[item.prefix][item.prompt].append(item)
    for (shared, _), by_prompt in groups.items():
        batch: list[BatchItem] = []
        packed = longest = 0
        for samples in by_prompt.values():
            for index, item in enumerate(samples):
                own = item.tokens - shared
                added = item.own_tokens if index else own
                # Attention alone sees padded rows, each with the prefix's keys. They are held to a budget of their own.
                padded = (len(batch) + 1) * (max(longest, own) + shared // 8)
                if batch and (packed + added > budget or padded > 2 * budget):
                    yield batch
                    batch, packed, longest, added = [], 0, 0, own
                batch.append(item)
                packed, longest = packed + added, max(longest, own)
        yield batch


def gather(planned: Sequence[Sequence[BatchItem]], traces: Iterator[Trace]) -> Iterator[list[tuple[Trace, BatchItem]]]:
    """Each batch's traces, reading no further than it needs."""
    wanted = {item.entry.id for batch in planned for item in batch}
    held: dict[str, Trace] = {}
    for batch in planned:
        for item in batch:
            while item.entry.id not in held:
                trace = next(traces, None)
                if trace is None:
                    raise file_changed()
                if trace.id in wanted:
                    held[trace.id] = trace
        yield [(held.pop(item.entry.id), item) for item in batch]


def file_changed() -> ProbekitError:
    return ProbekitError("The file of traces changed during extraction. Run the command again.")
