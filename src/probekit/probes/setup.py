"""From stores and options to all that a study starts from, and from its outcome to the probes that are saved."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, is_classifier

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.options import Address
from probekit.core.results import LIVE_PROBE, STACKED_PROBE
from probekit.data.grading.grader import MODEL_LABELLED
from probekit.data.labels import LabelKind, read_scores
from probekit.data.sets import set_names
from probekit.models.devices import choose_device
from probekit.probes.dataset import IN_DISTRIBUTION, NOT_FINITE, TraceSet, assemble, classes_of, joined
from probekit.probes.heads.stacked import StackedHead
from probekit.probes.labels import own_labels, require_fitting_options
from probekit.probes.learners import Learner
from probekit.probes.options import StudyOptions
from probekit.probes.partial import study_partial
from probekit.probes.results import LiveResults, as_feature
from probekit.probes.saved import Probe
from probekit.probes.screening import REMEDY, screened
from probekit.probes.study import Study
from probekit.probes.sweep import Margins
from probekit.probes.transfer import Conditions, differences_from_training, require_same_columns, require_transfer
from probekit.store.index import feature_order
from probekit.store.layout import Feature
from probekit.store.reader import Store

_FEW_NUMBERS = 10  # so few that they may be the codes of classes


class StudySetup:
    """Making one checks the classifier, the stores and the labels."""

    def __init__(
        self, options: StudyOptions, train: Sequence[Address], test: Sequence[Address], transfer: bool
    ) -> None:
        classifier = options.classifier
        self.learner = Learner(choose_device(options.device), classifier, options.seed, options.method)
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
        self.labels = own_labels(options, self.stores)
        self.kind: LabelKind = self.labels.kind if self.labels else "binary"
        require_fitting_options(options, self.labels)
        self._cut_off = options.cut_off
        self.train, self.tests = assemble(*self._roles, options.cut_off, self.labels)
        self.scores = own_scores(options)
        every = pd.concat([traces.table for traces in (self.train, *self.tests)], ignore_index=True)
        for name, values in self.scores.items():
            if joined(every, "id", values, "--scores")[: len(self.train)].isna().all():
                raise ProbekitError(f"No training trace has a {name}, so which way is up cannot be learnt. Add theirs.")
        self._unsound = list[Feature]()

    def screen(self, features: Sequence[Feature]) -> list[Feature]:
        """Read the training values, and leave out what is not finite. These are the features that are left."""
        self.train, kept = screened(self.train, features)
        self._unsound = [each for each in features if each not in kept]
        return kept

    def apart(self) -> list[TraceSet]:
        """Each store by itself, with nothing left out on account of another."""
        return assemble({}, self.stores, self._cut_off, self.labels)[1]

    def baselines(self) -> dict[str, list[Margins]]:
        """The user's scores on each set. Only their order counts."""

        def ranked(name: str, traces: TraceSet) -> Margins:
            values = traces.table["id"].map(self.scores[name]).to_numpy(float)
            if np.isnan(values).all():
                return Margins(values, f"--scores has no {name} for these traces")
            return Margins((rankdata(values, nan_policy="omit") - 0.5) / (~np.isnan(values)).sum())

        return {name: [ranked(name, traces) for traces in (self.train, *self.tests)] for name in self.scores}

    def notes(self) -> Iterator[str]:
        """What a reader of the study's numbers should know about its data."""
        sets, own = [self.train, *self.tests], self.labels
        if shared := self.train.excluded["problem"][self.train.excluded["exclusion"] == "in_test_set"].nunique():
            yield f"{shared} problem(s) occur in both the training and the test sets, and were left out of training."
        for traces in sets:
            reasons = traces.table["grade_reason"].dropna().unique()
            judges = {each.rpartition(":")[0] for each in reasons if each.startswith(MODEL_LABELLED) and not own}
            yield from (f"{traces.name}: the labels are {judge}." for judge in sorted(judges))
            excluded, total = traces.counts()["excluded"], len(traces) + len(traces.excluded)
            if (cut_off := excluded["cut_off"]) > total / 10:
                yield f"{traces.name}: {cut_off} of {total} traces were cut off, and are left out."
            if (nulls := excluded["unlabelled"]) > total / 5 and not own:
                yield f"{traces.name}: {nulls} of {total} traces have no label. Leaving them out may bias the AUC."
        yield from (sentence for sentences in self.differences.values() for sentence in sentences)
        broken = self.train.excluded["id"][self.train.excluded["exclusion"] == NOT_FINITE].tolist()
        for kind, left_out in (("training trace", broken), ("feature", self._unsound)):
            if left_out:
                yield f"{len(left_out)} {kind}(s), such as {left_out[0]}, are left out as not finite. {REMEDY}"
        if other := self.classifier_name:
            yield f"{other} stands in for the probe. It cannot be saved without a pickle, so there is no probe folder."
        if own:
            every = pd.concat([frame for traces in sets for frame in (traces.table, traces.excluded)])
            if unlabelled := int(every["correct"].isna().sum()):
                yield f"{unlabelled} of {len(every)} traces have no {own.column}, and are left out."
            if own.kind == "number" and len(values := set(own.values.values())) <= _FEW_NUMBERS:
                yield f"The {len(values)} values of {own.column} are regressed. Classes need names, or --positive."
            for traces in self.tests if own.kind == "classes" else ():
                known, here = set(classes_of(self.train)), set(classes_of(traces))
                if unseen := ", ".join(sorted(here - known)):
                    yield f"{traces.name}: no training trace is of {unseen}, so those traces are left out."
                if absent := ", ".join(sorted(known - here)):
                    yield f"{traces.name}: no trace is of {absent}, so the AUC is a mean over fewer classes."
            if strays := len(own.values.keys() - set(every[own.key])):
                yield f"{strays} label(s) match no trace in the stores."

    def probes(self, study: Study) -> tuple[dict[str, Probe], LiveResults | None]:
        """The probes to save, by folder, and the results of the one that can run live."""
        if study.probe is None:
            return {}, None
        train, tests = assemble(*self._roles, "wrong", self.labels)
        keys = np.array([int(key, 16) for key in train.table["keys"].explode().unique()], dtype=np.uint64)
        chosen = replace(study.probe, problem_keys=keys)
        if (live := study.live_probe) is None:
            return {"probe": chosen}, None
        feature = Feature(live.signal, live.layer, live.pool)
        running, results = study_partial(feature, train, tests, self.learner)
        live = replace(live, problem_keys=keys, running=running)
        probes = {"probe": chosen if chosen.signal == "ig" else live, LIVE_PROBE: live}
        if stack := study.stack:
            settings, signals = next(iter(self.stores.values())).settings, {m.feature.signal for m in stack.members}
            definitions = {key: value for key, value in settings.items() if key.removeprefix("signal ") in signals}
            single: Any = live.head
            members: Any = stack.members
            head = StackedHead(single, members, stack.reads_tokens, stack.knots, stack.coefficients, stack.intercept)
            probes[STACKED_PROBE] = replace(live, head=head, recipe=live.recipe | definitions)
        return probes, {"selected": as_feature(*feature), "partial": results}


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
        pooled = all(any(each.pool == "answer" for each in one.stored) for one in (first, store))
        if pooled and store.settings.get("answer_span") != first.settings.get("answer_span"):
            found[name].append(f"{name} has an answer pool that another version of probekit found. Extract both again.")
    return found


def own_scores(options: StudyOptions) -> dict[str, dict[str, float]]:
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
            "Extract them with the same --signals and --layers, and a pool such as mean; for questions alone, prompt."
        )
    if skipped := sorted(set.union(*held) - shared, key=feature_order):
        warn(f"left out {len(skipped)} feature(s) that only some training stores hold, such as {skipped[0]}.")
    return sorted(shared, key=feature_order)
