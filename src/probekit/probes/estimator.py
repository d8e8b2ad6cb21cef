"""The probe's model as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data


class BinaryClassifier(ClassifierMixin, BaseEstimator):
    """All that follows from the log-odds of the second class."""

    classes_: Any
    decision_function: Any

    def predict_proba(self, features: Any) -> np.ndarray:
        """[trace, 2] probabilities of the two classes, from [trace, feature] values."""
        second = expit(self.decision_function(features))
        return np.stack([1 - second, second], axis=1)

    def predict(self, features: Any) -> np.ndarray:
        margins = self.decision_function(features)
        if np.isnan(margins).any():
            raise ValueError("Some rows are NaN, as for an empty span, so they have no class. Leave them out.")
        return self.classes_[(margins > 0).astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class LinearProbe(BinaryClassifier):
    """Standardised L2 logistic regression, by probekit's solver. `C` is scikit-learn's.

    Samples of one problem are alike, so split by problem, as with `GroupKFold` and `store.traces["problem_id"]`.
    """

    def __init__(self, C: float = 0.01, device: str = "auto") -> None:
        self.C, self.device = C, device

    def fit(self, X: Any, y: Any) -> Self:
        from probekit.models.devices import choose_device  # torch is needed only to fit
        from probekit.probes.solver import fit_logistic

        X, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2:
            count = "one class" if len(self.classes_) == 1 else type_of_target(y)
            raise ValueError(f"Only binary classification is supported, and y is {count}.")
        if not self.C > 0:
            raise ValueError(f"C must be above 0, not {self.C}.")
        fits = fit_logistic(X.copy(), labels, np.ones((1, len(y))), [self.C], choose_device(self.device))
        self.coef_ = fits.weights[0].astype(float)
        self.intercept_ = fits.intercepts[0] - self.coef_ @ fits.centres[0]
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_[0] + self.intercept_[0]
