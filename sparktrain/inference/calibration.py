"""A correction of a network's outputs, and how a classifier's is fitted to the rates at which the classes occur."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain.data.dataset import MultiDataSet
from sparktrain.data.heads.losses.base import Loss
from sparktrain.data.heads.losses.classification import cross_entropy
from sparktrain.data.symbolic import Array
from sparktrain.models.base import Network
from sparktrain.serialization import storable

_PRIOR_VARIANCE = 4.0  # Of the scale and each shift. It keeps them finite on rows that the model separates.


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """``scale * outputs + shifts``: Platt's scaling for two classes, and a temperature with biases for more."""

    scale: float
    shifts: np.ndarray
    sorts: bool = False  # The outputs are quantiles, and each shift is for one place among the sorted ones.

    @classmethod
    def fitted(cls, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Calibration:
        from scipy.optimize import minimize  # Slow to import, and not needed on the workers.

        neutral, rows = np.r_[1.0, np.zeros(outputs.shape[1])], np.count_nonzero(weights)
        shares = weights / weights.sum()

        def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            losses, derivatives = cross_entropy(values[0] * outputs + values[1:], labels)
            gradient = np.r_[shares @ (derivatives * outputs).sum(axis=1), shares @ derivatives]
            pull = (values - neutral) / (_PRIOR_VARIANCE * rows)
            return shares @ losses + pull @ (values - neutral) / 2, gradient + pull

        bounds = [(1e-6, None), *[(None, None)] * outputs.shape[1]]
        found = minimize(loss_and_gradient, neutral, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12).x
        return cls(scale=float(found[0]), shifts=found[1:])


class CalibratedNetwork(Network):
    """For scoring only. Its loss is the head's own, whatever the network was trained by."""

    def __init__(self, network: Network, calibration: Calibration, loss: Loss) -> None:
        self._network, self._calibration, self._loss = network, calibration, loss

    def forward(self, features: Any) -> np.ndarray:
        return self._calibrated(self._network.forward(features))

    def traced(self, features: Any) -> Array:
        return self._calibrated(self._network.traced(features))

    def _calibrated(self, outputs: Array) -> Array:
        outputs = np.sort(outputs) if self._calibration.sorts else outputs
        return self._calibration.scale * outputs.astype(np.float64) + self._calibration.shifts

    def score(self, rows: Any) -> tuple[np.ndarray, float]:
        is_multi = isinstance(rows, MultiDataSet)
        outputs = self.forward(rows if is_multi else rows.features)
        losses = self._loss(outputs, next(iter(rows.labels.values())) if is_multi else rows.labels)[0]
        return outputs, float(losses.sum() if rows.weights is None else losses @ rows.weights)

    def initialize(self, random: np.random.Generator) -> None:
        raise TypeError("A calibrated network is not trained.")

    def loss_and_gradient(self, minibatch: Any) -> tuple[float, Any]:
        raise TypeError("A calibrated network is not trained.")
