"""Linear models. Their weights start at zero, and a binary one has a single weight vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain import checks
from sparktrain.data.encoding.objectives import Objective
from sparktrain.data.encoding.schema import Needs
from sparktrain.models import losses
from sparktrain.models.base import Model, Network
from sparktrain.models.keyed import KeyedNetwork
from sparktrain.models.layers import LayeredNetwork
from sparktrain.models.regression import Regression
from sparktrain.models.row_table import RowTable
from sparktrain.models.signature import Signature
from sparktrain.serialization import storable


@dataclass(frozen=True, kw_only=True)
class LinearModel(Model):
    """Minimizes the mean loss plus ``l1 * sum(abs(w)) + l2 / 2 * sum(w * w)``. The intercept is not penalized."""

    l1: float = 0.0
    l2: float = 0.0
    fit_intercept: bool = True

    is_linear = True

    def __post_init__(self) -> None:
        checks.number("l1", self.l1)
        checks.number("l2", self.l2)
        checks.flag("fit_intercept", self.fit_intercept)

    @property
    def needs(self) -> Needs:
        return super().needs._replace(has_intercept=self.fit_intercept)

    def loss(self, signature: Signature) -> losses.Loss:
        return signature.usual_loss

    def build(self, signature: Signature, *, gpu: int | None = None, dtype: type = np.float32) -> Network:
        widths = [signature.inputs, signature.outputs]
        loss = self.loss(signature)
        return LayeredNetwork(widths, loss, bias=self.fit_intercept, l1=self.l1, l2=self.l2, dtype=dtype)

    def build_on_tables(self, signature: Signature, tables: Sequence[RowTable]) -> Network:
        return KeyedNetwork(self.loss(signature), signature.inputs, self.fit_intercept, tables[0].read)


@storable
class LogisticRegression(LinearModel):
    """Binary or multinomial logistic regression, with the options ``l1``, ``l2`` and ``fit_intercept``."""

    task = "classification"

    @property
    def ends_in_log_odds(self) -> bool:
        return self.fit_intercept


@storable
class LinearSVC(LinearModel):
    """A linear support vector classifier (hinge loss), with the options ``l1``, ``l2`` and ``fit_intercept``.

    Its probabilities are a sigmoid or softmax of the margins: they rank rows, but are not calibrated.
    """

    task = "classification"

    def loss(self, signature: Signature) -> losses.Loss:
        return losses.hinge


@storable
@dataclass(frozen=True, kw_only=True, init=False, repr=False)
class LinearRegression(Regression, LinearModel):
    """Least squares or a generalized linear model, with the options ``l1``, ``l2`` and ``fit_intercept``.

    Args:
        loss: ``"squared"`` (the default), ``"absolute"``, ``"huber"``, ``"quantile"``, ``"poisson"``, ``"gamma"`` or
            ``"tweedie"``.
        quantiles: For ``"quantile"``: rising levels, such as ``[0.1, 0.5, 0.9]``. Each row gets a prediction of each.
        power: For ``"tweedie"``: between 1 and 2, and by default 1.5.
        delta: For ``"huber"``: the error beyond which the loss is linear. By default, one normalized unit.
        objective: Those four as one value, which is how they are kept and saved.
    """

    def __init__(
        self,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        fit_intercept: bool = True,
        loss: str | None = None,
        quantiles: Sequence[float] | None = None,
        power: float | None = None,
        delta: float | None = None,
        objective: Objective | None = None,
    ) -> None:
        self._set_objective(objective, loss=loss, quantiles=quantiles, power=power, delta=delta)
        LinearModel.__init__(self, l1=l1, l2=l2, fit_intercept=fit_intercept)

    def __repr__(self) -> str:
        return self._with_objective(LinearModel.__repr__(self))
