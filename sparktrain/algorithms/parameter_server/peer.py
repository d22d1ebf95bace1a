"""Training through the servers, as a scheme of the mesh. The worker step is the usual one, on a remote network."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from sparktrain.algorithms.parameter_server.client import Client
from sparktrain.algorithms.parameter_server.server import Server
from sparktrain.algorithms.parameter_server.sharding import Sharding
from sparktrain.algorithms.parameter_server.updater import ModelUpdater
from sparktrain.algorithms.peers import Member, PeerContext, Scheme
from sparktrain.data.loader.base import ShardLoader
from sparktrain.errors import DivergenceError
from sparktrain.models.keyed import KeyedNetwork
from sparktrain.models.linear import LinearModel
from sparktrain.optim.base import Optimizer
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.sparse_state import SparseState
from sparktrain.training.worker import Replica, timed

_REMEDY = 'Lower the updater\'s rate, use normalize="auto", or check the updater and the hooks'


@dataclass(frozen=True, kw_only=True)
class ParameterServers(Scheme):
    updater: ModelUpdater
    sharding: Sharding

    def member(self, seat: PeerContext, part: Any) -> Member:
        return _Worker(self, seat, part)

    def split(self, state: Any, size: int) -> list[Any]:
        return [list(enumerate(state.servers))[rank::size] for rank in range(size)]

    def join(self, parts: Sequence[Any]) -> SparseState:
        servers = sorted((each for part in parts for each in part), key=lambda each: each["number"])
        keys, weights = (np.concatenate([each[name] for each in servers]) for name in ("keys", "weights"))
        if not np.isfinite(weights).all():
            raise DivergenceError(f"Training diverged: a server holds a weight that is NaN or infinite. {_REMEDY}.")
        order = np.argsort(keys, kind="stable")
        return SparseState.of(keys.take(order), weights.take(order, axis=0), [each["updater"] for each in servers])

    def largest_message(self, state: Any) -> int:
        return 64 * self.sharding.keys * self.updater.values_per_key


class _RemoteNetwork(KeyedNetwork):
    """It is its own updater too: a step pushes the gradient as it is."""

    client: Client

    def weights_of(self, keys: np.ndarray) -> np.ndarray:
        return self.client.pull(keys)

    def updater(self, optimizer: Optimizer, state: np.ndarray | None) -> Any:
        return self

    def step(self, gradient: tuple[np.ndarray, float], rate: float, count: int) -> None:
        self.client.push(*gradient)


class _Worker(Member):
    def __init__(self, scheme: ParameterServers, seat: PeerContext, part: Sequence[tuple[int, Any]]) -> None:
        job, self._seat = seat.job, seat
        self._servers = [Server(number, copy.deepcopy(scheme.updater), scheme.sharding, each) for number, each in part]
        self._network = _RemoteNetwork(cast(LinearModel, job.model), job.signature)
        self._client = Client(seat.node, seat.size, scheme.sharding, self._servers, job.signature.outputs)
        self._network.client = self._client
        self._replica = Replica(job, seat.worker, network=self._network)
        self._replica.set_updater_state(None)
        self._loader = self._replica.loader(seat.shards) if len(seat.shards["train"]) else None

    @np.errstate(all="ignore")
    def train(self, round: Round) -> tuple[Result, None]:
        seat, client, result, began = self._seat, self._client, Result(), time.time()
        client.seconds = 0.0
        if self._loader is None:
            for _ in range(round.start, round.stop):
                client.skip_step()
        else:
            self._replica.begin(round)
            for minibatch, seconds in timed(self._loader.minibatches("train", round.epoch - 1, *round[2:], empty=True)):
                pulls = client.pulls
                self._replica.step(minibatch, seconds)
                if client.pulls == pulls:
                    client.skip_step()
            result = self._replica.finish()
        client.flush()
        self._require_finite(result, round)
        stats = SparkTrainingStats()
        stats.add("push_pull", began, client.seconds, round.number, seat.worker)
        stats.add("total", began, time.time() - began, round.number, seat.worker)
        return result.merge(Result(training_stats=stats)), None

    def _require_finite(self, result: Result, round: Round) -> None:
        own = [f"worker {worker}'s {what} by step {step:,}" for step, worker, what in result.diverged]
        own += [f"server {server.number}'s weights" for server in self._servers if not server.is_finite]
        if found := [each for texts in self._seat.node.share(own, self._seat.size) for each in texts]:
            raise DivergenceError(
                f"Training diverged in round {round.number} (epoch {round.epoch}): NaN or infinity arose in "
                f"{found[0]}. {_REMEDY}. The error's last_good is the model before this round."
            )

    def validate(self) -> Evaluation:
        seat = self._seat
        loader = ShardLoader(seat.shards, batch_size=seat.job.model.scoring_rows)
        most = max(seat.node.share(loader.steps("validation"), seat.size))
        evaluation = Evaluation.of(self._network, seat.job.labels, loader.minibatches("validation"))
        for _ in range(loader.steps("validation"), most):
            self._client.pull()
        return evaluation

    def snapshot(self) -> list[dict[str, Any]]:
        return [server.snapshot() for server in self._servers]
