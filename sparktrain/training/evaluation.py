"""A network's loss and metrics on labelled rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain.data.dataset import DataSet
from sparktrain.data.labels import ClassLabels, Targets
from sparktrain.errors import DataError
from sparktrain.metrics.classification import ClassificationTotals
from sparktrain.metrics.regression import RegressionTotals
from sparktrain.models.base import Network
from sparktrain.models.losses import probabilities


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Totals over any set of rows. With no arguments, over none."""

    rows: int = 0
    weight: float = 0.0
    loss: float = 0.0
    totals: Any = None

    @classmethod
    def of(cls, network: Network, labels: ClassLabels | Targets, batches: Iterable[DataSet]) -> Evaluation:
        whole = cls()
        for batch in batches:
            outputs = network.forward(batch.features).astype(np.float64)
            weights = np.ones(len(batch)) if batch.weights is None else batch.weights
            totals: ClassificationTotals | RegressionTotals
            if isinstance(labels, Targets):
                restore = labels.normalizer.denormalize
                totals = RegressionTotals.of(restore(outputs), restore(batch.labels), weights)
            else:
                totals = ClassificationTotals.of(probabilities(outputs), batch.labels, weights)
            loss = float(network.loss(outputs, batch.labels)[0] @ weights)
            whole = whole.merge(cls(len(batch), float(weights.sum()), loss, totals))
        return whole

    def merge(self, other: Evaluation) -> Evaluation:
        if not (self.rows and other.rows):
            return self if self.rows else other
        totals = self.totals.merge(other.totals)
        return Evaluation(self.rows + other.rows, self.weight + other.weight, self.loss + other.loss, totals)

    def metrics(self) -> dict[str, Any]:
        if not self.weight:
            cause = "all have a weight of zero" if self.rows else "are empty"
            raise DataError(f"The data to evaluate {cause}. Check the filters and weights that made it.")
        return {"loss": self.loss / self.weight, **self.totals.metrics(), "examples": self.rows}
