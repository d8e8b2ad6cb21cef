"""A trained probe, and its files `probe.json` and `probe.safetensors`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors.numpy

from probekit.core.cache import cache_key
from probekit.core.display import as_html
from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, read_json, write_bytes
from probekit.core.vocabulary import UNIT_POOLS
from probekit.models.extraction.prompts import without_varied_texts
from probekit.models.signals.spans import Spans
from probekit.probes.card import probe_card
from probekit.probes.estimator import BinaryClassifier, LinearProbe
from probekit.probes.heads import HEADS
from probekit.probes.heads.attention import AttentionHead, AttentionState
from probekit.probes.heads.base import Direction, Head, Projection, Responses, Score
from probekit.probes.heads.exit import Combination, ExitHead, Guarantee
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.parts import PartHead
from probekit.probes.responses import GeneratedParts, GeneratedResponse, StoredResponses
from probekit.probes.running import RunningProbe, RunningScore
from probekit.probes.storage import CARD, DESCRIPTION, TENSORS, Place, probe_folder, write_files
from probekit.probes.targets import TARGETS
from probekit.probes.targets.base import Target
from probekit.probes.targets.binary import Binary
from probekit.probes.transfer import (
    TRANSCRIPTS,
    Conditions,
    Difference,
    differences_from_training,
    require_same_columns,
    require_transfer,
)
from probekit.store.layout import Feature
from probekit.store.location import Location
from probekit.store.migrations.probes import PROBE_VERSION, upgraded
from probekit.store.reader import Store


@dataclass(frozen=True, eq=False, repr=False)
class Probe(BinaryClassifier):
    """A head, what its outputs mean, and what it was trained on."""

    head: Head
    recipe: dict[str, Any]  # that of the training stores
    sampling: list[dict[str, Any]]  # the settings that their traces were generated with
    target: type[Target] = Binary
    classes: tuple[str, ...] = ()  # of a label of several
    running: RunningProbe | None = None  # scores a response before it ends
    problem_keys: np.ndarray | None = None  # the training questions' keys, as uint64
    folder: Location = Path("probe")  # that it was loaded from
    card: str = ""  # the README.md there
    transfer: bool = False  # whether the command that holds it was given --transfer

    classes_ = np.array([False, True])

    @cached_property
    def projections(self) -> list[Projection]:
        """A token's projected row has the columns of each, in this order."""
        return [*self.head.projections, *([self.running.projection] if self.running else [])]

    @property
    def features(self) -> list[Feature]:
        """All that it reads of a finished response."""
        return [each.feature for each in self.head.projections]

    @property
    def signal(self) -> str:
        return self.features[0].signal

    @property
    def layer(self) -> int | None:
        return self.features[0].layer

    @property
    def pool(self) -> str | None:
        return self.features[0].pool

    @property
    def label(self) -> dict[str, Any] | None:
        """The `column` and `positive` classes that it predicts, if that is not correctness."""
        return self.recipe.get("label")

    @property
    def unit(self) -> str:
        """What gets a score: each `trace`, `step` or `token`."""
        return self.head.unit

    @property
    def locator(self) -> PartHead | None:
        """Its head, if it says which steps or tokens are wrong."""
        return self.head if isinstance(self.head, PartHead) else None

    @property
    def guarantee(self) -> Guarantee | None:
        """An exit probe's threshold, and the risk that it keeps to."""
        return self.head.guarantee if isinstance(self.head, ExitHead) else None

    @property
    def combination(self) -> Combination | None:
        """How an exit probe weighs a forced answer's confidence before it stops, if it does."""
        return self.head.combination if isinstance(self.head, ExitHead) else None

    @property
    def attends(self) -> bool:
        """Whether it is an attention probe, which gives each token the score of the text so far."""
        return isinstance(self.head, AttentionHead)

    @property
    def meaning(self) -> str:
        """What its score is, as a phrase."""
        if self.head.meaning:
            return self.head.meaning
        return self.target.meaning(self.label) if self.label else "the probability that the answer is right"

    @property
    def scored_by(self) -> dict[str, Any]:
        return self.head.describe() | ({"label": self.label} if self.label else {})

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.recipe, self.sampling)

    @property
    def scores_unfinished(self) -> bool:
        """Whether a response whose thinking never closed gets a score. Those train a probe of another label too."""
        return bool(self.label)

    @property
    def reads_turns(self) -> bool:
        """Whether it reads all the assistant's turns of a chat. One trained on single responses reads the last."""
        return self.unit != "trace" or TRANSCRIPTS in self.recipe

    @property
    def fingerprint(self) -> str:
        """Of all that takes a response's features to its scores."""
        tensors = {name: each for name, each in self.tensors().items() if not name.endswith(("sketch", "problems"))}
        return cache_key(described=self._described(), tensors=tensors)

    def direction(self, class_name: str | None = None) -> Direction:
        """That in which its score rises, or the probability of one of several classes."""
        if self.classes and class_name not in self.classes:
            raise ProbekitError(
                f"{self.folder} has a direction for each class. Give --class-name one of: {', '.join(self.classes)}."
            )
        if class_name is not None and not self.classes:
            raise ProbekitError(f"{self.folder} has only one direction, so it takes no --class-name. Leave it out.")
        return self.head.direction(self.classes.index(class_name) if self.classes else 0)

    def start(self, prompt_row: np.ndarray) -> "ProbeState | PartState | AttentionState":
        """For one response, from the projected row of its prompt's last token."""
        if isinstance(self.head, AttentionHead):
            return AttentionState(self.head)
        return PartState(self) if self.unit != "trace" else ProbeState(self, prompt_row)

    def score_responses(self, responses: Responses) -> list[Score]:
        scores, far = self.target.link(self.head.outputs(responses)).T, self.head.is_far(responses)
        return [Score(self._value(row), distant) for row, distant in zip(scores, far.tolist(), strict=True)]

    def score_store(self, store: Store) -> list[Score]:
        return self.score_responses(StoredResponses(store))

    def _value(self, scores: np.ndarray) -> float | dict[str, float] | None:
        if np.isnan(scores).any():
            return None
        return dict(zip(self.classes, scores.tolist(), strict=True)) if self.classes else float(scores[0])

    def scores(self, store: Store, transfer: bool = False) -> np.ndarray:
        """Each trace's probability or predicted number, or [trace, class] probabilities. Rows follow `store.traces`.

        It is NaN where a feature is missing or not finite. For a cut-off trace, it is no more than a ranking.
        A probe of steps has the rows of `store.steps`, and one of tokens those of every response, one after another.
        An exit probe's mean something only for the steps of the thinking.
        """
        require_same_columns(self.recipe, "the probe", store.settings, store.path)
        found = differences_from_training(self.conditions, Conditions(store.settings, store.sampling))
        if store.turns and not self.reads_turns:
            found.append(Difference("prompt", "whole transcripts, where training had single responses"))
        require_transfer(found, store.path, transfer)
        with np.errstate(invalid="ignore"):
            scores = self.target.link(self.head.outputs(StoredResponses(store)))
        return scores.T if self.classes else scores[0]

    def probabilities(self, store: Store, transfer: bool = False) -> np.ndarray:
        """As `scores`: for a probe of correctness, the probability that each trace of a store is right."""
        if not self.target.gives_probabilities:
            raise ProbekitError(f"This probe gives {self.meaning}, and no probability. Call probe.scores(store).")
        return self.scores(store, transfer)

    def decision_function(self, features: np.ndarray) -> np.ndarray:
        """The log-odds of being right, from [trace, feature] values. NaN for a row with a value that is not finite."""
        if not isinstance(self.head, LinearHead) or self.attends:
            raise ProbekitError("This probe reads more than one array, so give it a store: probe.probabilities(store).")
        if self.target is not Binary:
            raise ProbekitError("This probe is not of two classes, so give it a store: probe.scores(store).")
        features, (_, centre, weight, bias) = np.asarray(features), self.direction()
        if features.ndim != 2 or features.shape[1] != len(weight):
            raise ProbekitError(f"This probe takes an array [trace, {len(weight)}], not {list(features.shape)}.")
        with np.errstate(invalid="ignore", over="ignore"):
            margins = ((features - centre) @ weight).astype(np.float64)
        return np.where(np.isfinite(margins), margins + bias, np.nan)

    def fit(self, *_: Any) -> NoReturn:
        raise ProbekitError("A saved probe is fixed. sklearn.clone(probe) gives a LinearProbe to fit afresh.")

    def save(self, path: Place, public: bool = False) -> None:
        """Write it, with its card, to a folder, an fsspec URL or `hf://OWNER/NAME`.

        A new repository on the Hub is private unless it is to be `public`.
        """
        card = self.card if self.fingerprint in self.card else self.new_card()  # another's figures are not its own
        write_files(path, self._files() | {CARD: card.encode()}, public)

    def new_card(self, study: str = "") -> str:
        """`study` has the data and the figures of the study that made it."""
        facts = {"kind": self.head.kind, "fingerprint": self.fingerprint, **self._facts()}
        return probe_card(facts, self.recipe, without_varied_texts(self.sampling), study)

    def _files(self) -> dict[str, bytes]:
        record = {
            "format_version": PROBE_VERSION,
            **self._described(),
            "recipe": self.recipe,
            "sampling": without_varied_texts(self.sampling),
        }
        description = json.dumps(record, indent=1, allow_nan=False).encode() + b"\n"
        return {TENSORS: _tensor_bytes(self.tensors()), DESCRIPTION: description}

    def tensors(self) -> dict[str, np.ndarray]:
        """As `probe.safetensors` has them."""
        problems = {} if self.problem_keys is None else {"problems": self.problem_keys}
        return {**self.head.save()[1], **(self.running.save()[1] if self.running else {}), **problems}

    def _described(self) -> dict[str, Any]:
        kinds = {"kind": self.head.kind, "target": self.target.name, "classes": list(self.classes)}
        parts = (self.running.save()[0] if self.running else {}) | self.head.save()[0]
        return self.features[0]._asdict() | kinds | parts

    def __sklearn_clone__(self) -> LinearProbe:
        return LinearProbe()

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __repr__(self, *_: Any, **__: Any) -> str:
        return f"Probe(signal={self.signal!r}, layer={self.layer!r}, pool={self.pool!r})"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        return as_html([[["Probe", self.head.kind], *self._facts().items()]])

    def _facts(self) -> dict[str, object]:
        inputs = dict.fromkeys(f"{each.feature} ({len(each.centre):,} values)" for each in self.head.projections)
        running = "calibrated" if self.running else "of the text so far" if self.attends else "none"
        return {
            "gives": self.meaning,
            "reads": "; ".join(inputs),
            "model": self.recipe["model"],
            "running score": f"at each {self.unit}" if self.unit != "trace" else running,
        }


class ProbeState:
    """A probe's scores of one response, from the projected rows of its tokens."""

    def __init__(self, probe: Probe, prompt_row: np.ndarray) -> None:
        self._probe = probe
        self._running = RunningScore(probe.running) if probe.running else None
        self._columns = sum(each.columns for each in probe.head.projections)
        self._rows = [prompt_row[None, : self._columns].copy()]  # a span such as the answer is known only at the end

    def add(self, projected: np.ndarray, step_ends: Sequence[bool]) -> list[Score]:
        """The running score after each of the next [token, column]. `step_ends` says which end a step."""
        self._rows.append(projected[:, : self._columns].copy())
        if self._running and len(projected):
            return self._running.add(projected[:, self._columns :], step_ends)
        return [Score(None, False)] * len(projected)

    def finish(self, spans: Spans) -> Score:
        """The score of the whole response."""
        projections = self._probe.head.projections
        ends = np.cumsum([each.columns for each in projections])
        columns = np.split(np.concatenate(self._rows), ends[:-1], axis=1)
        return self._probe.score_responses(GeneratedResponse(dict(zip(projections, columns, strict=True)), spans))[0]


class PartState:
    """As `ProbeState`, for a probe of steps or tokens. A score holds until the next one ends, and the last is final."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._rows, self._latest = probe, list[np.ndarray](), Score(None, False)
        self._start = 0  # of the step that is under way

    def add(self, projected: np.ndarray, step_ends: Sequence[bool]) -> list[Score]:
        scores = []
        for row, ends_step in zip(projected, step_ends, strict=True):
            self._rows.append(row.copy())
            if ends_step or self._probe.unit == "token":
                rows, self._start = self._rows[self._start :], len(self._rows)
                (self._latest,) = self._scores(rows, [len(rows) - 1])
            scores.append(self._latest)
        return scores

    def parts(self, spans: Spans) -> list[Score]:
        """The score of each step or token of the finished response."""
        ends = spans.positions(UNIT_POOLS[self._probe.unit]) - len(spans.prompt)
        return self._scores(self._rows, ends.tolist()) if len(ends) else []

    def _scores(self, rows: Sequence[np.ndarray], ends: Sequence[int]) -> list[Score]:
        projections = self._probe.projections
        columns = np.split(np.stack(rows), np.cumsum([each.columns for each in projections[:-1]], dtype=int), axis=1)
        return self._probe.score_responses(GeneratedParts(dict(zip(projections, columns, strict=True)), ends))

    def finish(self, spans: Spans) -> Score:
        return self._latest


def save_probe(probe: Probe, folder: Path) -> None:
    """Without a card, for a job whose figures are yet to be summed up."""
    write_files(folder, probe._files())


def load_probe(path: Place | Probe) -> Probe:
    """Load a saved probe: a folder such as `DIR/probe`, a URL, `hf://OWNER/NAME`, or the name of one of probekit's."""
    if isinstance(path, Probe):
        return path
    if not isinstance(path, Place):
        raise ProbekitError(f"probe takes a folder, or what load_probe gave, and not {path!r:.60}.")
    folder = probe_folder(path)
    described = read_json(folder / DESCRIPTION)  # type: ignore[arg-type]
    check_version(described, PROBE_VERSION, folder)
    described, tensors = upgraded(described), read_tensors(folder / TENSORS)
    if described["kind"] not in HEADS or described["target"] not in TARGETS:
        kind = f"a {described['kind']} probe with a {described['target']} target"
        raise ProbekitError(f"{folder} holds {kind}, which this probekit does not know. Upgrade probekit.")
    feature = Feature(described["signal"], described["layer"], described["pool"])
    return Probe(
        HEADS[described["kind"]].load(feature, described, tensors),
        described["recipe"],
        described["sampling"],
        TARGETS[described["target"]],
        tuple(described["classes"]),
        running=RunningProbe.load(described, tensors) if "partial" in described else None,
        problem_keys=tensors.get("problems"),
        folder=folder,
        card=(folder / CARD).read_bytes().decode(errors="replace") if (folder / CARD).is_file() else "",
    )


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    write_bytes(path, _tensor_bytes(tensors))


def _tensor_bytes(tensors: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()})


def read_tensors(path: Location) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise ProbekitError(f"{path} is missing or damaged ({error}). Run `probekit probe` again.") from None
