"""The trained probe, as `probe.safetensors` and `probe.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors.numpy
from scipy.special import expit

from probekit.core.display import as_html
from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, read_json, write_bytes, write_json
from probekit.data.overlap import copy_keys
from probekit.probes.estimator import BinaryClassifier, LinearProbe
from probekit.probes.stack import MAY_BE_EMPTY, TOPK_TOKENS, Member, Stack, margins_of
from probekit.probes.transfer import Conditions, differences_from_training, require_same_columns, require_transfer
from probekit.store.layout import Feature
from probekit.store.reader import Store

FORMAT_VERSION = 3  # a probe is saved as the lowest version that holds it: 2 with a stack, 3 if that lists `absent`


def calibration_terms(margins: np.ndarray, seen: np.ndarray, doublings: int) -> np.ndarray:
    """[..., 2 * doublings + 2]. Slope and intercept may both change with each doubling of the tokens seen."""
    passed = (np.log2(seen)[..., None] - np.arange(-1, doublings)).clip(0, 1)  # the first column is 1
    return np.concatenate([passed * margins[..., None], passed], axis=-1)


@dataclass(frozen=True, eq=False)
class PartialProbe:
    """For unfinished responses. It reads each step's end if `pool` is `steps`, or else the mean so far."""

    signal: str
    layer: int | None
    pool: str
    prior: float  # the score until the first step ends
    centre: np.ndarray
    weight: np.ndarray
    sketch: np.ndarray
    calibration: np.ndarray

    def log_odds(self, margins: np.ndarray, seen: np.ndarray) -> np.ndarray:
        return calibration_terms(margins, seen, len(self.calibration) // 2 - 1) @ self.calibration


@dataclass(frozen=True, eq=False)
class Probe(BinaryClassifier):
    """The probability of being correct is `sigmoid((x - centre) @ weight + bias)`.

    Standardisation and calibration are folded into these three. `recipe` is that of the training stores, and
    `sampling` lists the settings that their traces were generated with.

    A stacked probe scores by its `stack` instead. The rest is then the best single probe, which tells far values.
    """

    signal: str
    layer: int | None
    pool: str | None
    centre: np.ndarray = field(repr=False)
    weight: np.ndarray = field(repr=False)
    bias: float = field(repr=False)
    recipe: dict[str, Any] = field(repr=False)
    sampling: list[dict[str, Any]] = field(repr=False)
    sketch: np.ndarray | None = field(default=None, repr=False)  # see `ood.py`
    problem_keys: np.ndarray | None = field(default=None, repr=False)  # the training questions' keys, as uint64
    running: PartialProbe | None = field(default=None, repr=False)  # scores a response before it ends
    stack: Stack | None = field(default=None, repr=False)
    folder: Path = field(default=Path("probe"), repr=False)  # that it was loaded from
    transfer: bool = field(default=False, repr=False)  # whether the command that holds it was given --transfer

    classes_ = np.array([False, True])

    @property
    def label(self) -> dict[str, Any] | None:
        """The `column` and `positive` classes that it predicts, if that is not correctness."""
        return self.recipe.get("label")

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.recipe, self.sampling)

    @property
    def scores_unfinished(self) -> bool:
        """Whether a response whose thinking never closed gets a score. Those train a probe of another label too."""
        return bool(self.label)

    def decision_function(self, features: np.ndarray) -> np.ndarray:
        """The log-odds of being right, from [trace, feature] values. NaN for a row with a value that is not finite."""
        if self.stack:
            raise ProbekitError(
                "A stacked probe reads several features, so give it a store: probe.probabilities(store)."
            )
        features = np.asarray(features)
        if features.ndim != 2 or features.shape[1] != len(self.weight):
            raise ProbekitError(f"This probe takes an array [trace, {len(self.weight)}], not {list(features.shape)}.")
        return margins_of(features, self.centre, self.weight) + self.bias

    def was_trained_on(self, question: str) -> bool:
        known = self.problem_keys
        return known is not None and any(np.uint64(int(key, 16)) in known for key in copy_keys(question))

    def fit(self, *_: Any) -> NoReturn:
        raise ProbekitError("A saved probe is fixed. sklearn.clone(probe) gives a LinearProbe to fit afresh.")

    def __sklearn_clone__(self) -> LinearProbe:
        return LinearProbe()

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        label = self.label and f"{self.label['column']} is {' or '.join(self.label['positive'])}"
        shown = {
            "predicts": label or "the answer is right",
            "reads": f"{Feature(self.signal, self.layer, self.pool)} ({len(self.weight):,} values)",
            **({"reads": _stack_inputs(self.stack)} if self.stack else {}),
            "model": self.recipe["model"],
            "running score": "calibrated" if self.running else "none",
        }
        return as_html([[["Probe", ""], *shown.items()]])

    def probabilities(self, store: Store, transfer: bool = False) -> np.ndarray:
        """The probability that each trace of a store is right, with rows as in `store.traces`.

        It is NaN where a feature is missing or not finite. For a cut-off trace, it is no more than a ranking.
        """
        require_same_columns(self.recipe, "the probe", store.settings, store.path)
        found = differences_from_training(self.conditions, Conditions(store.settings, store.sampling))
        require_transfer(found, store.path, transfer)
        if self.stack:
            return expit(self.stack.on_store(store))
        return expit(self.decision_function(store.features(self.signal, self.layer, self.pool)))


def features_of(probe: Probe) -> list[Feature]:
    """All that it reads of a finished response."""
    own, stack = Feature(probe.signal, probe.layer, probe.pool), probe.stack
    return [own, *(member.feature for member in stack.members), *[TOPK_TOKENS] * stack.reads_tokens] if stack else [own]


def _stack_inputs(stack: Stack) -> str:
    cheap = ["token probabilities"] * stack.reads_tokens + ["length"]
    return "; ".join([*(str(member.feature) for member in stack.members), *cheap])


def save_probe(probe: Probe, folder: Path) -> None:
    tensors = {"centre": probe.centre, "weight": probe.weight, "bias": np.array([probe.bias])}
    described = {name: getattr(probe, name) for name in ("signal", "layer", "pool", "recipe", "sampling")}
    optional = {"sketch": probe.sketch, "problems": probe.problem_keys}
    tensors |= {name: value for name, value in optional.items() if value is not None}
    if probe.running:
        parts = vars(probe.running).items()
        tensors |= {f"partial.{name}": value for name, value in parts if isinstance(value, np.ndarray)}
        described["partial"] = {name: value for name, value in parts if not isinstance(value, np.ndarray)}
    version = 1
    if stack := probe.stack:
        tensors |= {"stack.knots": stack.knots, "stack.coefficients": stack.coefficients}
        for index, member in enumerate(stack.members):
            tensors |= {f"stack.{index}.centre": member.centre, f"stack.{index}.weight": member.weight}
        members = [member.feature._asdict() for member in stack.members]
        described["stack"] = {"members": members, "reads_tokens": stack.reads_tokens, "intercept": stack.intercept}
        version, absent = 2, [member.absent for member in stack.members]
        if any(member.absent != 0 for member in stack.members if member.feature.pool in MAY_BE_EMPTY):
            version, described["stack"]["absent"] = 3, absent
    write_tensors(folder / "probe.safetensors", tensors)
    write_json(folder / "probe.json", {"format_version": version, **described})


def load_probe(path: str | PathLike[str] | Probe) -> Probe:
    """Load the probe that `probe` or `run` saved in `DIR/probe` or `DIR/stacked-probe`."""
    if isinstance(path, Probe):
        return path
    if not isinstance(path, str | PathLike):
        raise ProbekitError(f"probe takes a folder, or what load_probe gave, and not {path!r:.60}.")
    folder = Path(path).expanduser()
    if not (folder / "probe.json").is_file():
        raise ProbekitError(f"{folder} holds no probe. Give the `probe` folder inside a run's output.")
    described = read_json(folder / "probe.json")
    check_version(described, FORMAT_VERSION, folder)
    del described["format_version"]
    tensors = read_tensors(folder / "probe.safetensors")
    if partial := described.pop("partial", None):
        arrays = {name.partition(".")[2]: value for name, value in tensors.items() if name.startswith("partial.")}
        partial = PartialProbe(**partial | arrays)
    if stack := described.pop("stack", None):
        features = [Feature(**each) for each in stack.pop("members")]
        absent = stack.pop("absent", [0.0] * len(features))
        members = tuple(
            Member(feature, tensors[f"stack.{index}.centre"], tensors[f"stack.{index}.weight"], absent[index])
            for index, feature in enumerate(features)
        )
        stack = Stack(members, knots=tensors["stack.knots"], coefficients=tensors["stack.coefficients"], **stack)
    return Probe(
        **described,
        centre=tensors["centre"],
        weight=tensors["weight"],
        bias=float(tensors["bias"][0]),
        sketch=tensors.get("sketch"),
        problem_keys=tensors.get("problems"),
        running=partial,
        stack=stack,
        folder=folder,
    )


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    write_bytes(path, safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise ProbekitError(f"{path} is missing or damaged ({error}). Run `probekit probe` again.") from None
