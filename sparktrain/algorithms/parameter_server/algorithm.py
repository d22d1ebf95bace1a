"""How a fit through a parameter server differs from one by averaging, before and after its rounds."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.algorithms.parameter_server.keyed import KeyedUpdater
from sparktrain.algorithms.parameter_server.options import ServerOptions, auto_batch_size, auto_epochs, auto_updater
from sparktrain.algorithms.parameter_server.peer import ParameterServers
from sparktrain.algorithms.parameter_server.rules import FTRL
from sparktrain.algorithms.parameter_server.sharding import Sharding
from sparktrain.algorithms.parameter_server.updater import ModelUpdater
from sparktrain.api.fit import Fitting
from sparktrain.checks import Auto
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.loader.base import rows_in_a_pass
from sparktrain.models.linear import LinearModel
from sparktrain.optim.sgd import SGD
from sparktrain.serialization import deserialize, serialize
from sparktrain.training.schedule import Plan, Round
from sparktrain.training.sparse_state import SparseState


@dataclass(frozen=True, kw_only=True)
class _ServerPlan(Plan):
    """Workers have no optimizer: they push the gradient as it is."""

    num_servers: int
    updater: ModelUpdater

    def settings(self) -> dict[str, Any]:
        unused = ("optimizer", "outer_optimizer", "average_optimizer_state", "averaging_frequency")
        return {name: value for name, value in super().settings().items() if name not in unused}

    def round_settings(self, round: Round) -> dict[str, Any]:
        return {}


class ServerFitting(Fitting):
    _options: ServerOptions
    model: LinearModel

    def _check_model(self) -> None:
        if not isinstance(self.model, LinearModel):
            raise TypeError(
                f"The parameter server trains LogisticRegression, LinearRegression and LinearSVC, but the model is "
                f"{self.model!r:.80}. Train that with ParameterAveragingTrainingMaster."
            )
        updater, earlier = self._updater(self._options), self._earlier
        if (self.model.l1 or self.model.l2) and not isinstance(updater, FTRL):
            raise ValueError(
                f"The model's l1 and l2 reach every weight, which {type(updater).__name__} does not. "
                "Use FTRL as the updater, or leave them out."
            )
        if earlier and not (isinstance(updater, KeyedUpdater) or self._keeps_servers(updater)):
            raise ValueError(
                f"A warm start with {type(updater).__name__} restores its own snapshots, and so needs a model that it "
                "trained, with the same num_servers and sharding. Keep those, or use a built-in updater."
            )

    @property
    def _needs(self) -> Needs:
        return self.model.needs._replace(is_keyed=True)

    def users_objects(self) -> dict[str, Any]:
        return {**super().users_objects(), "The updater": self._options.updater}

    def _updater(self, options: ServerOptions, rows: int = 1) -> ModelUpdater:
        if isinstance(options.updater, ModelUpdater):
            return options.updater
        earlier = self._earlier.config.get("updater") if self._earlier else None
        if isinstance(earlier, str):
            raise ValueError(
                f"The fitted model was trained with your own updater, {earlier}. Pass it as updater again."
            )
        return auto_updater(rows) if earlier is None else deserialize(earlier, {})

    def _has_same(self, updater: ModelUpdater, *settings: str) -> bool:
        """Whether the earlier fit's updater was of this class, with the same reduction and those settings."""
        assert self._earlier is not None
        rules = self._earlier.config.get("updater"), serialize(updater, {}, strict=False)
        before, now = (
            [each.get(name) for name in ("type", "reduction", *settings)] if isinstance(each, dict) else each
            for each in rules
        )
        return before == now

    def _keeps_servers(self, updater: ModelUpdater) -> bool:
        assert self._earlier is not None
        config, options = self._earlier.config, self._options
        is_same = self._has_same(updater) and config["sharding"] == options.sharding
        return is_same and options.num_servers in ("auto", config["num_servers"])

    def _make_plan(self, options: Any, shard_rows: Sequence[int], epochs: int | Auto) -> Plan:
        workers = sum(rows > 0 for rows in shard_rows)
        rows = sum(rows_in_a_pass(each, options.train_ratio) for each in shard_rows)
        batch_size = auto_batch_size(rows, workers) if options.batch_size == "auto" else options.batch_size
        updater, servers = self._updater(options, rows), options.num_servers
        if checks.is_auto(servers):
            keeps = self._earlier and not isinstance(updater, KeyedUpdater)
            servers = self._earlier.config["num_servers"] if self._earlier and keeps else workers
        return _ServerPlan(
            rows=rows,
            epochs=auto_epochs(rows) if epochs == "auto" else epochs,
            batch_size=batch_size,
            steps_per_epoch=math.ceil(rows / (workers * batch_size)),
            averaging_frequency=options.steps_per_round,
            optimizer=SGD(learning_rate=1.0),
            outer_optimizer=SGD(learning_rate=1.0),
            average_optimizer_state=False,
            shuffle_limit=options.shuffle_limit,
            train_ratio=options.train_ratio,
            seed=options.seed,
            num_servers=servers,
            updater=updater,
        )

    def scheme(self) -> ParameterServers:
        plan, signature, model = self._job.plan, self._job.signature, self.model
        assert isinstance(plan, _ServerPlan)
        updater = copy.copy(plan.updater)
        told = {"values_per_key": signature.outputs, "intercept_key": signature.inputs if model.fit_intercept else None}
        if isinstance(updater, FTRL):
            rows = plan.rows / plan.steps_per_epoch if updater.reduction == "sum" else 1
            updater.penalties_of_a_step = model.l1 * rows, model.l2 * rows
        vars(updater).update(told)
        keys = signature.inputs + model.fit_intercept
        sharding = Sharding(kind=self._options.sharding, servers=plan.num_servers, keys=keys)
        return ParameterServers(updater=updater, sharding=sharding)

    def _first_state(self) -> SparseState:
        scheme, outputs = self.scheme(), self._job.signature.outputs
        updater, sharding = scheme.updater, scheme.sharding
        if self._earlier is not None:
            earlier = self._earlier.state
        elif (bias := self._first_bias("updater")) is not None:
            earlier = SparseState.of(np.array([updater.intercept_key], np.int32), bias[None].astype(np.float32), [None])
        else:
            return SparseState.of(np.zeros(0, np.int32), np.zeros((0, outputs), np.float32), [None] * sharding.servers)
        if not isinstance(earlier, SparseState):
            earlier = SparseState.of_dense(earlier.parameters.reshape(-1, outputs))
        if not isinstance(updater, KeyedUpdater):
            return earlier
        whole = updater.pooled(earlier.servers) if self._earlier and self._has_same(updater) else None
        if whole is None or not self._has_same(updater, "alpha", "beta", "l2"):  # FTRL's weights follow from these.
            whole = updater.with_weights(whole, earlier.keys.astype(np.int64), earlier.parameters)
        owners = sharding.owners(whole["keys"])
        parts = [updater.part(whole, *sharding.range_of(each), owners == each) for each in range(sharding.servers)]
        return replace(earlier, servers=parts)
