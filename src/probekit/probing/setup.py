"""From stores and options to all that a study starts from, and from its outcome to the probes that are saved."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, is_classifier

from probekit.core.console import warn
from probekit.core.errors import ProbekitError, differences
from probekit.core.options import Address
from probekit.core.results import LIVE_PROBE, STACKED_PROBE
from probekit.data.labels import LabelKind, read_scores
from probekit.data.sets import set_names
from probekit.grading.grader import MODEL_LABELLED
from probekit.models.devices import choose_device
from probekit.probing.dataset import IN_DISTRIBUTION, TraceSet, assemble, classes_of, joined
from probekit.probing.labels import own_labels, require_fitting_options
from probekit.probing.learners import Learner
from probekit.probing.options import StudyOptions
from probekit.probing.partial import study_partial
from probekit.probing.results import LiveResults, as_feature
from probekit.probing.saved import Probe, check_compatible
from probekit.probing.study import Study
from probekit.probing.sweep import Margins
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
        opened = first, *others = [Store(each) for each in (*train, *test)]
        for store in others:
            check_compatible(first.settings, first.path, store, transfer)
        names = set_names([IN_DISTRIBUTION, *(store.path for store in opened)])[1:]
        named = list(zip(names, opened, strict=True))
        self.stores, self._roles = dict(named), (dict(named[: len(train)]), dict(named[len(train) :]))
        self.labels = own_labels(options, self.stores)
        self.kind: LabelKind = self.labels.kind if self.labels else "binary"
        require_fitting_options(options, self.labels)
        self._cut_off = options.cut_off
        self.train, self.tests = assemble(*self._roles, options.cut_off, self.labels)
        self.scores = own_scores(options)
        every = pd.concat([traces.table for traces in (self.train, *self.tests)], ignore_index=True)
        ends = np.cumsum([len(traces) for traces in (self.train, *self.tests)])[:-1]
        self._scores = {
            name: np.split(joined(every, "id", values, "--scores").to_numpy(float), ends)
            for name, values in self.scores.items()
        }
        for name, (values, *_) in self._scores.items():
            if np.isnan(values).all():
                raise ProbekitError(f"No training trace has a {name}, so which way is up cannot be learnt. Add theirs.")

    def apart(self) -> list[TraceSet]:
        """Each store by itself, with nothing left out on account of another."""
        return assemble({}, self.stores, self._cut_off, self.labels)[1]

    def baselines(self) -> dict[str, list[Margins]]:
        """The user's scores on each set. Only their order counts, and a missing one is given the middle of that."""

        def ranked(name: str, values: np.ndarray) -> Margins:
            if (missing := np.isnan(values)).all():
                return Margins(values, f"--scores has no {name} for these traces")
            return Margins(np.where(missing, 0.5, (rankdata(values, nan_policy="omit") - 0.5) / (~missing).sum()))

        return {name: [ranked(name, values) for values in sets] for name, sets in self._scores.items()}

    def notes(self) -> Iterator[str]:
        """What a reader of the study's numbers should know about its data."""
        sets, own = [self.train, *self.tests], self.labels
        if shared := self.train.excluded["problem"][self.train.excluded["exclusion"] == "in_test_set"].nunique():
            yield f"{shared} problem(s) occur in both the training and the test sets, and were left out of training."
        for traces in sets:
            for name, store in traces.stores.items():
                if pending := store.pending_traces:
                    yield f"{name}: extraction is unfinished, so {pending} of its traces are not here yet."
            reasons = traces.table["grade_reason"].dropna().unique()
            judges = {each.rpartition(":")[0] for each in reasons if each.startswith(MODEL_LABELLED) and not own}
            yield from (f"{traces.name}: the labels are {judge}." for judge in sorted(judges))
            excluded, total = traces.counts()["excluded"], len(traces) + len(traces.excluded)
            if (cut_off := excluded["cut_off"]) > total / 10:
                yield f"{traces.name}: {cut_off} of {total} traces were cut off, and are left out."
            if (nulls := excluded["unlabelled"]) > total / 5 and not own:
                yield f"{traces.name}: {nulls} of {total} traces have no label. Leaving them out may bias the AUC."
        recipes = [store.recipe for store in self.stores.values()]
        if any(differences(recipe, recipes[0], ["weights"]) for recipe in recipes):
            yield f"The stores come from different models: {', '.join(dict.fromkeys(r['model'] for r in recipes))}."
        elif any(differences(recipe, recipes[0], ["config"]) for recipe in recipes):
            yield "The stores come from the same weights under different configs."
        if len(dtypes := sorted({recipe["dtype"] for recipe in recipes})) > 1:
            yield f"The stores were extracted in different dtypes: {', '.join(dtypes)}."
        if other := self.classifier_name:
            yield f"{other} stands in for the probe. It cannot be saved without a pickle, so there is no probe folder."
        for name, by_set in self._scores.items():
            for traces, missing in zip(sets, map(np.isnan, by_set), strict=True):
                if missing.any() and not missing.all():
                    yield f"{traces.name}: {missing.sum()} of {len(traces)} traces have no {name}, and get the median."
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

    def later_notes(self) -> Iterator[str]:
        """What came to light as the values were read."""
        for traces in (self.train, *self.tests):
            for trace, feature in islice(traces.non_finite.items(), 1):
                yield (
                    f"{traces.name}: {len(traces.non_finite)} trace(s) hold NaN or infinite values, such as {trace} in "
                    f"{feature}. Their columns' medians stand in. To be rid of them, extract with --dtype float32."
                )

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
            probes[STACKED_PROBE] = replace(live, stack=stack, recipe=live.recipe | definitions)
        return probes, {"selected": as_feature(*feature), "partial": results}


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
