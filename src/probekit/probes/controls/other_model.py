"""Another model's activations of the same text. What it can tell as well is no knowledge of the writer's alone."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from probekit.core.cache import cache_key
from probekit.core.errors import ProbekitError
from probekit.core.job import execute
from probekit.core.vocabulary import PLAIN_TEXT, SIGNALS, VECTOR_POOLS
from probekit.data.prompts import named_columns
from probekit.data.traces import Trace
from probekit.models.extraction.job import ExtractionJob
from probekit.models.extraction.options import ExtractOptions
from probekit.models.model import Model
from probekit.models.runtime.workers import InProcess
from probekit.probes.controls.base import Control, Reading, identity_of
from probekit.probes.results import OTHER_MODEL
from probekit.store.layout import Feature
from probekit.store.reader import Store

_ENDING = 64  # letters and digits of a response. Templates write its thinking in different ways, and this alike


class _Reader(Control):
    name, is_like_the_probe = OTHER_MODEL, True

    def features(self, store: Store, probed: Sequence[Feature]) -> list[Feature]:
        """Of the probe's pools, and of any signal: the two stores may share nothing but token probabilities."""
        pools = {each.pool for each in probed}
        return [x for x in store.stored if x.pool in pools and (x.layer is not None or "tokens" not in pools)]


class OtherModel(_Reader):
    """It reads each stored question and response in its own chat template, at the depths of the probe's layers."""

    def __init__(self, name: str, device: str) -> None:
        self._model = model = Model(name, device=device)
        self.identity, self.weight_bytes = [*identity_of(name, model.revision), model.dtype_name], model.weight_bytes

    def check(self, stores: Mapping[str, Store], probed: Sequence[Feature]) -> None:
        if chats := next((each for each in stores.values() if each.turns), None):
            raise ProbekitError(
                f"{chats.path} holds transcripts, of which a store's text lacks the tools' results. Extract their file "
                "with the other model, and give that store to --control-stores."
            )

    def read(self, store: Store, ids: Collection[str], probed: Sequence[Feature], folder: Path) -> Reading:
        model, is_text = self._model, any(PLAIN_TEXT in each for each in store.sampling)
        depth = (model.layers - 1) / max(store.recipe["layers"] - 1, 1)
        capture = {
            "signals": sorted({each.signal for each in probed if each.signal in SIGNALS and each.pool}) or ["mlp"],
            "layers": sorted({round(each.layer * depth) for each in probed if each.layer is not None}) or None,
            "pool": sorted({each.pool for each in probed if each.pool in (*VECTOR_POOLS, "tokens")}) or ["mean"],
            "first_tokens": store.recipe["first_tokens"],
        }
        prompting = {} if is_text else {name: _shared(store, name) for name in ("system", "prompt_template")}
        options = ExtractOptions.of(capture | prompting | {"traces": [{}], "model": model.name, "skip_long": True})
        tags = next(
            ({"thinking_tags": each["thinking_tags"]} for each in store.sampling if "thinking_tags" in each), {}
        )

        def traces() -> Iterator[Trace]:
            extra = {PLAIN_TEXT: True} if is_text else tags
            return (Trace(name, name, asked, said, extra=extra) for name, asked, said in store.texts() if name in ids)

        if not ids:
            return Reading(store, {})
        root = folder / f"{cache_key(model=self.identity, store=str(store.path), capture=capture)}.zarr"
        own: Store = execute(ExtractionJob(options, InProcess(model), root, "only source", traces))
        return Reading(own, {name: row for row, name in enumerate(own.traces["id"])})

    def close(self) -> None:
        self._model.unload()


def _shared(store: Store, name: str) -> str | None:
    """The text of a setting that all its traces had, unless that needs their columns."""
    first, *others = [each.get(name) for each in store.sampling] or [None]
    with suppress(ProbekitError):
        if isinstance(first, str) and all(each == first for each in others) and not named_columns(first, {}):
            return first
    return None


class OtherStores(_Reader):
    """The user has extracted the same traces with another model."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._stores = [Store(each) for each in paths]
        self.identity = [[each.recipe["model"], each.digest(each.stored)] for each in self._stores]

    def check(self, stores: Mapping[str, Store], probed: Sequence[Feature]) -> None:
        for store in stores.values():
            own, rows = self._matched(store)
            if not rows:
                raise ProbekitError(
                    f"No store of --control-stores has the traces of {store.path}, with the same ids and texts. "
                    "Extract the same file of traces with the other model, and add that store."
                )
            wanted, held = ({str(x.pool) for x in each if x.layer is not None} for each in (probed, own.stored))
            if wanted - held:
                raise ProbekitError(
                    f"{own.path} lacks activations that the probe may read, so it would be too weak a control. "
                    f"Extract it with --pool {' '.join(sorted(wanted))}, or probe fewer pools."
                )

    def read(self, store: Store, ids: Collection[str], probed: Sequence[Feature], folder: Path) -> Reading:
        return self._matched(store)

    def _matched(self, store: Store) -> Reading:
        """Ids would not do: another model's own samples of the same problems may have the same ones."""
        wanted = set(_keys(store))
        found = [
            Reading(own, {key[0]: row for row, key in enumerate(_keys(own)) if key in wanted}) for own in self._stores
        ]
        return max(found, key=lambda each: len(each.rows))


def _keys(store: Store) -> Iterator[tuple[str, str]]:
    """Each trace's id and a digest of its text. Templates differ too much in a transcript's calls to compare those."""
    for name, question, response in store.texts():
        ending = len(store.turns[name]) if name in store.turns else "".join(filter(str.isalnum, response))[-_ENDING:]
        yield name, cache_key(question=question, ending=ending)
