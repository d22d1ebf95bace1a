"""The state of a linear model that keeps only the weights that are not zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from scipy import sparse

from sparktrain.models.base import Model, Network, Signature
from sparktrain.models.keyed import StoredKeyedNetwork
from sparktrain.models.linear import LinearModel
from sparktrain.serialization import storable
from sparktrain.training.state import State

MOST_DENSE_VALUES = 2**27


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class SparseState(State):
    """``parameters`` has a row for each of the rising ``keys``, and ``servers`` each updater's snapshot."""

    keys: np.ndarray
    servers: Sequence[Any]

    @classmethod
    def of(cls, keys: np.ndarray, weights: np.ndarray, servers: Sequence[Any]) -> SparseState:
        nothing = {"buffers": np.zeros(0, np.float32), "counters": np.zeros(0, np.int64)}
        return cls(keys=keys, parameters=weights, servers=servers, **nothing)  # type: ignore[arg-type]

    @classmethod
    def of_dense(cls, weights: np.ndarray) -> SparseState:
        keys = np.flatnonzero(weights.any(axis=1)).astype(np.int32)
        return cls.of(keys, weights[keys], [None])

    def for_scoring(self) -> State:
        return replace(self, servers=())

    def network(self, model: Model, signature: Signature, gpu: int | None = None) -> Network:
        return StoredKeyedNetwork(cast(LinearModel, model), signature, self.keys, self.parameters)

    def dense(self, model: Model, signature: Signature) -> State:
        shape = signature.inputs + cast(LinearModel, model).fit_intercept, signature.outputs
        if shape[0] * shape[1] > MOST_DENSE_VALUES:
            raise ValueError(
                f"The model has {shape[0] * shape[1]:,} parameters, and at most {MOST_DENSE_VALUES:,} are given as a "
                "dense array. Use sparse_parameters."
            )
        weights = np.zeros(shape, np.float32)
        weights[self.keys] = self.parameters
        return State(parameters=weights.ravel(), buffers=self.buffers, counters=self.counters)

    def named(self, model: Model, signature: Signature) -> dict[str, Any]:
        """The weights as a SciPy array with a row for each feature, and any intercept."""
        is_weight = self.keys < signature.inputs
        rows, outputs = np.nonzero(self.parameters * is_weight[:, None])
        entries = self.parameters[rows, outputs], (self.keys[rows], outputs)
        named = {"weights_0": sparse.csc_array(entries, shape=(signature.inputs, signature.outputs))}
        bias = self.parameters[~is_weight].sum(axis=0)
        return {**named, "bias_0": bias} if cast(LinearModel, model).fit_intercept else named
