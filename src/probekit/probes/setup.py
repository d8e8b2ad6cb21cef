"""From stores and options to all that a study starts from, and from its outcome to the probes that are saved."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, is_classifier

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.options import Address
from probekit.core.vocabulary import ACTIVATIONS, DEFAULT_SIGNALS
from probekit.data.grading.grader import MODEL_LABELLED
from probekit.data.labels import LabelColumn, read_scores
from probekit.data.sets import set_names
from probekit.models.devices import choose_device
from probekit.probes.dataset import IN_DISTRIBUTION, NOT_FINITE, TraceSet, assemble, joined, screened
from probekit.probes.doubts import doubts
from probekit.probes.heads.base import Head
from probekit.probes.labels import require_fitting_options, user_labels
from probekit.probes.learners import Learner
from probekit.probes.options import StudyOptions
from probekit.probes.predictions import Predictions
from probekit.probes.saved import Probe
from probekit.probes.steps import sequence_features
from probekit.probes.targets import target_for
from probekit.probes.targets.base import Target
from probekit.probes.transfer import (
    TRANSCRIPTS,
    Conditions,
    differences_from_training,
    require_same_columns,
    require_transfer,
)
from probekit.store.index import feature_order
from probekit.store.layout import ANSWER_SPAN, STEP_RULE, Feature, resolve_layers
from probekit.store.migrations.identities import without
from probekit.store.reader import Store

_SPARSE = ("attention", "ig")  # the signals of which a store does not have every token
_FEW_NUMBERS = 10  # so few that they may be the codes of classes
_REMEDY = "To be rid of them, extract with --dtype float32."


class StudySetup:
    """Making one checks the classifier, the stores and the labels."""

    def __init__(
        self,
        options: StudyOptions,
        train: Sequence[Address],
        test: Sequence[Address],
        transfer: bool,
        labelled: bool = True,
    ) -> None:
        classifier = options.classifier
        device = choose_device(options.device)
        self.learner = Learner(device, classifier, options.seed, options.method, options.attention_window)
        if classifier is not None and not (isinstance(classifier, BaseEstimator) and is_classifier(classifier)):
            raise ProbekitError(
                "classifier takes an instance of a scikit-learn classifier, such as RandomForestClassifier()."
            )
        self.classifier_name = None if classifier is None else " ".join(repr(classifier).split())
        opened = [Store(each) for each in (*train, *test)]
        names = set_names([IN_DISTRIBUTION, *(store.path for store in opened)])[1:]
        named = list(zip(names, opened, strict=True))
        self.stores, self._roles = dict(named), (dict(named[: len(train)]), dict(named[len(train) :]))
        self.differences = _differences(self._roles[0], self.stores, transfer)
        self.labels, self._labelled = user_labels(options, self.stores) if labelled else None, labelled
        self.kind = target_for(self.labels)
        require_fitting_options(options, self.labels)
        self._cut_off, self._select = options.cut_off, options.select
        self.train, self.tests = assemble(*self._roles, options.cut_off, self.labels, labelled)
        self.scores = user_scores(options)
        every = pd.concat([traces.table for traces in self.sets], ignore_index=True)
        for name, values in self.scores.items():
            if joined(every, "id", values, "--scores")[: len(self.train)].isna().all():
                raise ProbekitError(f"No training trace has a {name}, so which way is up cannot be learnt. Add theirs.")
        self._unsound = list[Feature]()

    @property
    def sets(self) -> list[TraceSet]:
        return [self.train, *self.tests]

    def require_trainable(self) -> None:
        self.kind.require_trainable(self.train, self._select)

    def target_of(self, train: TraceSet) -> Target:
        return self.kind(train.labels, train.problems, self.learner, self._select)

    def screen(self, features: Sequence[Feature]) -> list[Feature]:
        """Read the training values, and leave out what is not finite. These are the features that are left."""
        self.train, kept = screened(self.train, features)
        if not (kept and len(self.train)):
            stores = ", ".join(self.train.stores)
            raise ProbekitError(f"Too many values in {stores} are NaN or infinite to train on. {_REMEDY}")
        self._unsound = [each for each in features if each not in kept]
        return kept

    def apart(self) -> list[TraceSet]:
        """Each store by itself, with nothing left out on account of another."""
        return assemble({}, self.stores, self._cut_off, self.labels)[1]

    def baselines(self) -> dict[str, list[Predictions]]:
        """The user's scores on each set. Only their order counts."""

        def ranked(name: str, traces: TraceSet) -> Predictions:
            values = traces.table["id"].map(self.scores[name]).to_numpy(float)
            if np.isnan(values).all():
                return Predictions(values, f"--scores has no {name} for these traces")
            return Predictions((rankdata(values, nan_policy="omit") - 0.5) / (~np.isnan(values)).sum())

        return {name: [ranked(name, traces) for traces in self.sets] for name in self.scores}

    def notes(self, features: Sequence[Feature]) -> Iterator[str]:
        """What a reader of the study's numbers should know about its data."""
        excluded = self.train.excluded
        shared = excluded["problem"][excluded["exclusion"] == "in_test_set"].nunique()
        if shared:
            yield f"{shared} problem(s) occur in both the training and the test sets, and were left out of training."
        if not self.labels:
            yield from (note for traces in self.sets for note in _grading_notes(traces))
        yield from (sentence for sentences in self.differences.values() for sentence in sentences)
        yield from (doubt for name, store in self.stores.items() for doubt in doubts(name, store, features))
        broken = excluded["id"][excluded["exclusion"] == NOT_FINITE].tolist()
        for kind, left_out in (("training trace", broken), ("feature", self._unsound)):
            if left_out:
                yield f"{len(left_out)} {kind}(s), such as {left_out[0]}, are left out as not finite. {_REMEDY}"
        if other := self.classifier_name:
            yield f"{other} stands in for the probe. It cannot be saved without a pickle, so there is no probe folder."
        if self.labels:
            yield from self._label_notes(self.labels)

    def _label_notes(self, labels: LabelColumn) -> Iterator[str]:
        every = pd.concat([frame for traces in self.sets for frame in (traces.table, traces.excluded)])
        unlabelled, values = (every["exclusion"] == "unlabelled").sum(), set(labels.values.values())
        if unlabelled:
            yield f"{unlabelled} of {len(every)} traces have no {labels.column}, and are left out."
        if labels.kind == "number" and len(values) <= _FEW_NUMBERS:
            yield f"The {len(values)} values of {labels.column} are regressed. Classes need names, or --positive."
        for traces in self.tests:
            unseen, absent = traces.classes - self.train.classes, self.train.classes - traces.classes
            if unseen:
                names = ", ".join(sorted(unseen))
                yield f"{traces.name}: no training trace is of {names}, so those traces are left out."
            if absent:
                names = ", ".join(sorted(absent))
                yield f"{traces.name}: no trace is of {names}, so the AUC is a mean over fewer classes."
        strays = labels.values.keys() - set(every[labels.key])
        if strays:
            yield f"{len(strays)} label(s) match no trace in the stores."

    @cached_property
    def with_cut_off(self) -> tuple[TraceSet, list[TraceSet]]:
        """The sets, with the traces that were cut off among them as failures."""
        return assemble(*self._roles, "wrong", self.labels, self._labelled)

    def probes(self, heads: Mapping[str, Head], target: Target) -> dict[str, Probe]:
        """Each head, with a record of its training."""
        every = [settings for store in self.train.stores.values() for settings in store.sampling]
        sampling = [settings for place, settings in enumerate(every) if settings not in every[:place]]
        keys = np.array([int(key, 16) for key in self.with_cut_off[0].table["keys"].explode().unique()], np.uint64)
        return {
            name: Probe(head, self._recipe(head), sampling, type(target), target.classes, problem_keys=keys)
            for name, head in heads.items()
        }

    def _recipe(self, head: Head) -> dict[str, Any]:
        """The first store's, without the definitions of the signals that this head does not read."""
        settings = next(iter(self.stores.values())).settings
        read = {projection.feature.signal for projection in head.projections}
        definitions = {name for name in settings if name == "ig" or name.startswith("signal ")}
        recipe = without(settings, {name for name in definitions if name.removeprefix("signal ") not in read})
        recipe |= {TRANSCRIPTS: True} if any(store.turns for store in self.train.stores.values()) else {}
        recipe |= {"label": self.train.label} if self.train.label else {}
        return recipe | ({} if self.learner.is_logistic else {"method": self.learner.method})


def _grading_notes(traces: TraceSet) -> Iterator[str]:
    reasons = traces.table["grade_reason"].dropna().unique()
    judges = {each.rpartition(":")[0] for each in reasons if each.startswith(MODEL_LABELLED)}
    yield from (f"{traces.name}: the labels are {judge}." for judge in sorted(judges))
    cut_off, nulls = traces.exclusions["cut_off"], traces.exclusions["unlabelled"]
    total = len(traces) + len(traces.excluded)
    if cut_off > total / 10:
        yield f"{traces.name}: {cut_off} of {total} traces were cut off, and are left out."
    if nulls > total / 5:
        yield f"{traces.name}: {nulls} of {total} traces have no label. Leaving them out may bias the AUC."


def _differences(train: Mapping[str, Store], stores: Mapping[str, Store], transfer: bool) -> dict[str, list[str]]:
    """By store, how it was made otherwise than the training ones. Training stores are compared with the first.

    Without `transfer`, another model is refused.
    """
    first, found = next(iter(train.values())), {}
    for name, store in stores.items():
        require_same_columns(first.settings, first.path, store.settings, store.path)
        sampling = first.sampling if name in train else [each for own in train.values() for each in own.sampling]
        own = differences_from_training(
            Conditions(first.settings, sampling), Conditions(store.settings, store.sampling)
        )
        require_transfer([each for each in own if each.kind == "model"], store.path, transfer)
        found[name] = [f"{name} has {each.text}." for each in own]
        for pool, rule, what in (("answer", ANSWER_SPAN, "an answer pool"), ("steps", STEP_RULE, "steps")):
            pooled = all(any(each.pool == pool for each in one.stored) for one in (first, store))
            if pooled and store.settings.get(rule) != first.settings.get(rule):
                found[name].append(f"{name} has {what} that another version of probekit found. Extract both again.")
    return found


def user_scores(options: StudyOptions) -> dict[str, dict[str, float]]:
    return {name: read_scores(options.scores, name) for name in options.score_column or ["score"] if options.scores}


def choose_features(
    stores: Iterable[Store], signals: Sequence[str] | None, layers: Sequence[int] | None, pools: Sequence[str] | None
) -> list[Feature]:
    """Those that every training store holds whole. Whatever is asked for by name must be among them."""
    held = [
        {each for each in store.pooled(signals, layers, pools) if store.has_responses or each.pool == "prompt"}
        for store in stores
    ]
    shared = set.intersection(*held)
    if not shared:
        raise ProbekitError(
            "The training stores share no signal, layer and pool with one vector for each trace. "
            "Extract them with the same --signals and --layers, and a pool such as mean; for questions alone, prompt. "
            "For labels on steps or spans, give --unit step or --unit token."
        )
    skipped = sorted(set.union(*held) - shared, key=feature_order)
    if skipped:
        warn(f"left out {len(skipped)} feature(s) that only some training stores hold, such as {skipped[0]}.")
    return sorted(shared, key=feature_order)


def attended_features(
    stores: Iterable[Store], signals: Sequence[str] | None, layers: Sequence[int] | None
) -> list[Feature]:
    """As `choose_features`, for `--method attention`."""
    stores = list(stores)
    layers = layers and resolve_layers(layers, stores[0].recipe["layers"], stores[0].recipe["model"])
    answered = all(store.has_responses for store in stores)
    found = sequence_features(stores, "tokens", signals, layers, _SPARSE) if answered else []
    lacking = {*(signals or ()), *(layers or ())}.difference(_SPARSE, *((each.signal, each.layer) for each in found))
    if lacking or not (found if signals else [each for each in found if each.layer is not None]):
        which = ", ".join(sorted(map(str, lacking))) or "activations"
        raise ProbekitError(
            f"--method attention reads each token of a response, and the training stores lack those of {which}. "
            "Run `probekit extract` with --pool tokens, for a few --layers of --signals such as residual."
        )
    return found


def measured_only(features: Sequence[Feature], signals: Sequence[str] | None) -> tuple[str, ...]:
    """The signals that no saved probe may read. vLLM does not show attention, and a default probe must run there."""
    is_default = signals is None or set(signals) == set(DEFAULT_SIGNALS)
    return ("attention",) if is_default and any(each.signal in ACTIVATIONS for each in features) else ()
