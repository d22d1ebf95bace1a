"""One worker and the servers in its task. The step is the usual one, on a network that pulls its weights."""

from __future__ import annotations

import copy
import time
from functools import partial
from typing import Any, cast

import numpy as np

from sparktrain.algorithms.parameter_server.client import Client
from sparktrain.algorithms.parameter_server.server import Server, ServerSnapshot
from sparktrain.algorithms.parameter_server.sharding import Sharding
from sparktrain.algorithms.parameter_server.updater import ModelUpdater
from sparktrain.algorithms.peers import Means, Peer, PeerContext
from sparktrain.data.dataset import DataSet
from sparktrain.data.loader import ShardLoader
from sparktrain.errors import DivergenceError
from sparktrain.models.keyed import KeyedNetwork
from sparktrain.models.linear import LinearModel
from sparktrain.optim.base import Updater
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.worker import Lookahead, Replica

REMEDY = 'Lower the updater\'s rate, use normalize="auto", or check the updater and the hooks'


class _Pusher(Updater):
    """Takes the optimizer's place in a replica, and pushes the gradient to the servers."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def step_at(self, gradient: Any, step: int, total_steps: int, rate_scale: float, count: int) -> None:
        self._client.push(*gradient)


class ServerPeer(Peer[list[ServerSnapshot]]):
    def __init__(
        self, context: PeerContext, updater: ModelUpdater, sharding: Sharding, part: list[ServerSnapshot]
    ) -> None:
        self._context, model, signature = context, cast(LinearModel, context.job.model), context.job.signature
        self._servers = [Server(saved.number, copy.deepcopy(updater), sharding, saved.updater) for saved in part]
        self._client = Client(context.node, context.size, sharding, self._servers, signature.outputs)
        self._network = KeyedNetwork(
            model.loss_function(signature), signature.inputs, model.fit_intercept, self._client.pull
        )
        self._replica = Replica(context.job, context.worker, network=self._network)
        self._replica.updater = _Pusher(self._client)
        self._loader = self._replica.loader(context.shards) if len(context.shards["train"]) else None

    @np.errstate(all="ignore")
    def train(self, round: Round) -> tuple[Result, Means]:
        context, client, result, began = self._context, self._client, Result(), time.time()
        client.seconds = 0.0
        if self._loader is None:
            for _ in range(round.start, round.stop):
                client.skip_step()
        else:
            self._replica.begin(round)
            minibatches = Lookahead(self._loader.minibatches("train", round.epoch - 1, *round[2:], empty=True))
            client.meanwhile = partial(self._prepare, minibatches)
            for minibatch, seconds in minibatches:
                pulls = client.pulls
                self._replica.step(minibatch, seconds)
                if client.pulls == pulls:  # The minibatch had no rows.
                    client.skip_step()
            result = self._replica.finish()
        client.flush()
        self._require_finite(result, round)
        stats = SparkTrainingStats()
        stats.add("push_pull", began, client.seconds, round.number, context.worker)
        stats.add("total", began, time.time() - began, round.number, context.worker)
        return result.merge(Result(training_stats=stats)), {}

    def _prepare(self, minibatches: Lookahead) -> None:
        """Prepare the next minibatch while messages are in flight, which happens twice in each step.

        The first call fetches it. The second finds its distinct keys, unless a hook might still change its features.
        """
        was_fetched = minibatches.is_ahead
        if isinstance(upcoming := minibatches.peek(), DataSet) and was_fetched and not self._context.job.hooks:
            self._network.expect(upcoming.features)

    def _require_finite(self, result: Result, round: Round) -> None:
        """Raise the same error on all workers if any worker or server has met NaN or infinity."""
        own = [f"worker {worker}'s {what} by step {step:,}" for step, worker, what in result.diverged]
        own += [f"server {server.number}'s weights" for server in self._servers if not server.is_finite]
        if found := [text for texts in self._context.node.all_gather(own, self._context.size) for text in texts]:
            raise DivergenceError(
                f"Training diverged in round {round.number} (epoch {round.epoch}): NaN or infinity arose in "
                f"{found[0]}. {REMEDY}. The error's last_good is the model before this round."
            )

    def validate(self) -> Evaluation:
        context = self._context
        loader = ShardLoader(context.shards, batch_size=context.job.model.scoring_rows)
        most_steps = max(context.node.all_gather(loader.steps("validation"), context.size))
        batches = loader.minibatches("validation")
        evaluation = Evaluation.of(self._network, context.job.labels, batches, metrics=context.job.metrics)
        for _ in range(loader.steps("validation"), most_steps):
            self._client.pull()  # This task's servers must answer the workers that have more rows.
        return evaluation

    def snapshot(self) -> list[ServerSnapshot]:
        return [server.snapshot() for server in self._servers]
