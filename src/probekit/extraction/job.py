"""An extraction job: check every trace, work out what the store lacks, and add it."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from probekit.console import progress, say
from probekit.data.traces import Trace
from probekit.errors import ProbekitError
from probekit.extraction.batching import batches
from probekit.extraction.checks import Checks
from probekit.extraction.encoding import Encoded, Encoder
from probekit.extraction.estimate import estimate
from probekit.extraction.replay import IgSettings, replay
from probekit.extraction.survey import Survey
from probekit.models.budget import Estimate
from probekit.models.text import decode
from probekit.store.index import Index
from probekit.store.labels import Labels
from probekit.store.layout import Entry, Feature, is_unused, start_store
from probekit.store.writer import Writer
from probekit.vocabulary import ATTENTION_STRIDE, TOP_K


class Job:
    """Making a job reads the traces once and refuses what is wrong. Only `run` loads the model's weights."""

    def __init__(
        self,
        read: Callable[[], Iterator[Trace]],
        root: Path,
        encoder: Encoder,
        wanted: set[Feature],
        ig: IgSettings,
        skip_long: bool,
    ) -> None:
        self._read, self._root, self._encoder, self._model, self._ig = read, root, encoder, encoder.model, ig
        self._index = index = None if is_unused(root) else Index(root)
        asked_for_ig = any(feature.signal == "ig" for feature in wanted)
        if index:
            if not asked_for_ig and "ig" in index.settings:
                self._ig = IgSettings(**index.settings["ig"])
            self._refuse_differences(self._settings() | {"ig": asdict(self._ig)})
            wanted = wanted | index.complete  # new traces get all that the others have
        self._survey = Survey(encoder, index, wanted, self._ig.target)
        self._survey.read(read(), skip_long)

    def estimate(self, batch_tokens: int) -> Estimate:
        return estimate(self._model, [each.tally for each in self._survey.passes], batch_tokens)

    def run(self, batch_tokens: int) -> None:
        model, passes = self._model, self._survey.passes
        if self._survey.first:
            _show(self._survey.first)
        settings = self._settings() | {"weights": model.fingerprint}
        self._refuse_differences(settings)
        start_store(self._root, {"model": model.name, "revision": model.revision, "layers": model.layers} | settings)
        Labels(self._root).update(self._survey.labels, self._survey.sampling)
        if not passes:
            say(f"{self._root} already holds these {len(self._survey.labels)} traces.")
            return
        checks = Checks(model)
        with progress("extract", sum(len(each.entries) for each in passes), "trace") as bar:
            for each in passes:
                plan, traces = each.tally.plan, self._encode(dict(each.entries))
                with Writer(self._root, plan, settings | ({"ig": asdict(self._ig)} if "ig" in plan else {})) as writer:
                    for trace, record in replay(model, plan, self._ig, batches(traces, batch_tokens)):
                        writer.add(record)
                        checks.add(plan, trace, record)
                        bar.update()
        checks.finish()

    def _settings(self) -> dict[str, Any]:
        return {
            "tokenizer": self._model.tokenizer_fingerprint,
            "dtype": self._model.dtype_name,
            "first_tokens": self._encoder.first_tokens,
            "top_k": TOP_K,
            "attention_stride": ATTENTION_STRIDE,
        }

    def _refuse_differences(self, settings: dict[str, Any]) -> None:
        stored = self._index.settings if self._index else {}
        if changed := [name for name, value in settings.items() if stored.get(name, value) != value]:
            differences = "; ".join(f"{name} {stored[name]} there, {settings[name]} here" for name in changed)
            raise ProbekitError(
                f"{self._root} was made another way, with the model {stored['model']}: {differences}. "
                "Use the same model and settings, or give a new --out."
            )

    def _encode(self, entries: dict[str, Entry]) -> Iterator[Encoded]:
        for trace in self._read():
            if trace.id in entries:
                encoded = self._encoder(trace)
                if encoded.entry != entries[trace.id]:
                    break
                del entries[trace.id]
                yield encoded
        if entries:
            raise ProbekitError("The file of traces changed during extraction. Run the command again.")


def _show(trace: Encoded) -> None:
    prompt, response = (
        decode(trace.spans.tokenizer, ids.tolist()) for ids in (trace.spans.prompt, trace.spans.response)
    )
    prompt, response = (text if len(text) < 700 else f"{text[:400]} [...] {text[-250:]}" for text in (prompt, response))
    say(f"The first trace, as the model reads it:\n{'-' * 40}\n{prompt}{response}\n{'-' * 40}")
