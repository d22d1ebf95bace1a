"""The user's own metrics. Each gives a number for every row, so that its mean does not depend on the partitions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.heads.base import Head, Scored

OwnMetrics = Mapping[str, Callable[..., Any]]
_TAKEN = "loss examples accuracy precision recall f1 auc pr_auc confusion_matrix rmse mae r2 coverage residuals ndcg"


def checked(metrics: object, encoder: Encoder) -> OwnMetrics:
    if metrics is None:
        return {}
    given = checks.instance("metrics", metrics, Mapping, 'a dict of functions, such as {"profit": f}')
    labels = encoder.labels[0]
    if given and encoder.label_names is not None:
        raise ValueError("metrics is for a model with one output, and this one has named outputs. Leave it out.")
    if given and not labels.columns:
        raise ValueError("metrics compares predictions with labels, and this model has none. Leave it out.")
    taken = [*_TAKEN.split(), "calibration", labels.metric]
    for name, function in given.items():
        if not (isinstance(name, str) and callable(function)):
            raise TypeError(f"metrics must map names to functions, but it has {name!r:.40}: {function!r:.40}.")
        if name in taken:
            raise ValueError(f"metrics has {name!r}, which is one of sparktrain's own. Choose another name.")
        if _takes_probabilities(function) and not labels.has_probabilities:
            raise ValueError(f"The metric {name!r} takes probabilities, which a regression lacks. Leave them out.")
    return dict(given)


def users_objects(metrics: OwnMetrics) -> dict[str, object]:
    """Under the names by which a message speaks of them."""
    return {f"The metric {name!r}": metric for name, metric in metrics.items()}


def sums(metrics: OwnMetrics, head: Head, scored: Scored) -> dict[str, float]:
    """Add up each metric over the rows, by their weights."""
    if not metrics:
        return {}
    (labels, predictions, probabilities), weights = head.for_own_metrics(scored), scored.weights
    found = {}
    for name, function in metrics.items():
        more = {"probabilities": probabilities.copy()} if _takes_probabilities(function) else {}
        values = np.asarray(function(labels.copy(), predictions.copy(), **more), np.float64)
        if values.shape != weights.shape:
            raise ValueError(
                f"The metric {name!r} gave the shape {values.shape} for {len(weights):,} rows. It must give a number "
                "for each row, and sparktrain takes their mean: lambda labels, predictions: abs(labels - predictions)."
            )
        found[name] = float(values[weights > 0] @ weights[weights > 0])
    return found


def _takes_probabilities(function: Callable[..., Any]) -> bool:
    return not isinstance(function, np.ufunc) and "probabilities" in inspect.signature(function).parameters
