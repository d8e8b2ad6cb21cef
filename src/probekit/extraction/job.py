"""An extraction job: check every trace, work out what the store lacks, and add it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from probekit.console import progress, say, warn
from probekit.data.traces import Trace
from probekit.errors import ProbekitError
from probekit.extraction.batching import batches
from probekit.extraction.checks import Checks
from probekit.extraction.encoding import Encoded, Encoder, ids_match_text
from probekit.extraction.replay import IgSettings, replay
from probekit.models.text import decode
from probekit.store.index import Index
from probekit.store.labels import Label, Labels
from probekit.store.layout import Entry, Feature, is_unused, plan_for, start_store
from probekit.store.writer import Writer
from probekit.vocabulary import ATTENTION_STRIDE, TOP_K


@dataclass
class _Survey:
    entries: dict[str, Entry] = field(default_factory=dict)
    labels: dict[str, Label] = field(default_factory=dict)
    sampling: list[dict[str, Any]] = field(default_factory=list)
    first: Encoded | None = None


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
        self._read, self._root, self._encoder, self._model, self.ig = read, root, encoder, encoder.model, ig
        self._index = index = None if is_unused(root) else Index(root)
        asked_for_ig = any(feature.signal == "ig" for feature in wanted)
        if index:
            if not asked_for_ig and "ig" in index.settings:
                self.ig = IgSettings(**index.settings["ig"])
            self._refuse_differences(self._settings() | {"ig": asdict(self.ig)})
            wanted = wanted | index.complete  # new traces get all that the others have
        self._survey = self._look_over(skip_long)
        self.work = self._missing(wanted)  # the traces that lack each set of features

    def run(self, batch_tokens: int) -> None:
        model = self._model
        if self.work and self._survey.first:
            _show(self._survey.first)
        settings = self._settings() | {"weights": model.fingerprint}
        self._refuse_differences(settings)
        start_store(self._root, {"model": model.name, "revision": model.revision, "layers": model.layers} | settings)
        Labels(self._root).update(self._survey.labels, self._survey.sampling)
        if not self.work:
            say(f"{self._root} already holds these {len(self._survey.entries)} traces.")
            return
        checks = Checks(model)
        with progress("extract", sum(map(len, self.work.values())), "trace") as bar:
            for features, entries in self.work.items():
                plan = plan_for(features)
                traces = self._encode({entry.id: entry for entry in entries})
                with Writer(self._root, plan, settings | ({"ig": asdict(self.ig)} if "ig" in plan else {})) as writer:
                    for batch in batches(traces, batch_tokens):
                        for trace, record in zip(batch, replay(model, plan, self.ig, batch), strict=True):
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

    def _look_over(self, skip_long: bool) -> _Survey:
        survey, model = _Survey(), self._model
        too_long, misspelt = [], []
        for trace in self._read():
            encoded = self._encoder(trace)
            if len(encoded.spans) > model.context:
                problem = (
                    f"Trace {trace.id} is too long: {len(encoded.spans)} tokens, where the context of "
                    f"{model.name} holds {model.context}."
                )
                if not skip_long:
                    raise ProbekitError(f"{problem} Remove it, or pass --skip-long to leave such traces out.")
                too_long.append(problem)
                continue
            if trace.response_token_ids and not ids_match_text(encoded):
                misspelt.append(trace.id)
            survey.first = survey.first or encoded
            survey.entries[trace.id] = encoded.entry
            survey.labels[trace.id] = Label(trace.problem_id, trace.correct, trace.cut_off, trace.grade_reason)
            sampling = trace.extra.get("sampling")
            if isinstance(sampling, dict) and sampling not in survey.sampling:
                survey.sampling.append(sampling)
        if too_long:
            warn(f"left out {len(too_long)} trace(s). {too_long[0]}")
        if not survey.entries:
            raise ProbekitError(f"Every trace is too long for {model.name}. Use a model with a longer context.")
        if misspelt:
            warn(
                f"in {len(misspelt)} trace(s), such as {misspelt[0]}, the token ids do not spell the response. The "
                "ids are replayed. If the text was edited, or another tokenizer made them, remove the ids."
            )
        return survey

    def _missing(self, wanted: set[Feature]) -> dict[frozenset[Feature], list[Entry]]:
        index = self._index
        digests = dict(zip(index.traces["id"], index.traces["digest"], strict=True)) if index else {}
        held: dict[str, set[frozenset[Feature]]] = defaultdict(set)
        for part in index.parts if index else ():
            for name in part.traces["id"]:
                held[name].add(part.features)
        lacking = cache(lambda have: frozenset(wanted.difference(*have)))
        work = defaultdict(list)
        for name, entry in self._survey.entries.items():
            if digests.get(name, entry.digest) != entry.digest:
                raise ProbekitError(
                    f"Trace {name} has changed since it was stored in {self._root}: its text or its prompt "
                    "differs. Give it a new id, or extract into a new store."
                )
            if features := lacking(frozenset(held[name])):
                work[features].append(entry)
        return dict(work)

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
