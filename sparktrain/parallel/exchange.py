"""The thread exchange: this thread feeds each round's minibatches to the trainers, and merges their results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import chain, cycle

from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.data.dataset import MultiDataSet, Rows
from sparktrain.data.loader import MinibatchReader
from sparktrain.data.shards.shard import Shard
from sparktrain.parallel.trainer import Trainer
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.loop import Commit
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.state import State
from sparktrain.training.tables import CommittedState
from sparktrain.training.worker import Job, Replica, timed


class ThreadExchange:
    """Runs rounds on trainers whose threads last for the whole fit. The first error of any stops them all."""

    name = "threads"

    def __init__(
        self,
        job: Job,
        algorithm: Averaging,
        shards: Sequence[Mapping[str, Shard]],
        make_trainer: Callable[[Replica, str], Trainer],
        stop: threading.Event,
    ) -> None:
        self._algorithm, self._shards, self._stop = algorithm, shards, stop
        self._errors: list[BaseException] = []
        self._step_lock = threading.Lock()
        gpus = job.model.local_gpus
        self._replicas = [Replica(job, worker, worker % gpus if gpus else None) for worker in range(len(shards))]
        self.trainers = [
            make_trainer(replica, f"{job.run_id}_thread_{replica.worker}")
            for replica in self._replicas
            if len(shards[replica.worker]["train"])
        ]
        self._loaders = [trainer.replica.loader(shards[trainer.replica.worker]) for trainer in self.trainers]

    @property
    def is_stopped(self) -> bool:
        return self._stop.is_set()

    @property
    def state(self) -> State:
        return self._committed.snapshot()

    def start(self, state: State) -> None:
        self._committed, self._is_loaded = CommittedState(state), False
        for replica in self._replicas:
            replica.follow(self._committed.tables)
        for trainer in self.trainers:
            trainer.set_uncaught_exception_handler(self._stop_all(trainer.exception_handler))
            trainer.start()

    def _stop_all(
        self, users: Callable[[Trainer, BaseException], None] | None
    ) -> Callable[[Trainer, BaseException], None]:
        def handle(failed: Trainer, error: BaseException) -> None:
            self._errors.append(error)
            for trainer in self.trainers:
                trainer.request_stop()
            if users is not None and error is self._errors[0]:
                users(failed, error)

        return handle

    def close(self) -> None:
        for trainer in self.trainers:
            trainer.request_stop()
        for trainer in self.trainers:
            trainer.shutdown()

    def advance(self, rounds: Sequence[Round]) -> list[Commit]:
        round, stats = rounds[0], SparkTrainingStats()
        self._result: Result | None = None
        start, result = self._algorithm.attempt(self._committed.dense, round, partial(self._run, round, stats))
        round = round._replace(stop=self._furthest + 1)
        with stats.timed("process_params", round.number):
            self._committed.commit(self._algorithm.commit(start, result, round), result.row_changes)
        return [Commit(round, result.merge(Result(training_stats=stats)))]

    def _run(self, round: Round, stats: SparkTrainingStats, state: State) -> Result:
        """Train one round from ``state``. A fit that was told to stop does not run its round again."""
        if self._result is not None and self.is_stopped:
            return self._result
        with stats.timed("broadcast", round.number):
            for trainer in self.trainers:
                if trainer.averaging_required() or not self._is_loaded or self._result is not None:
                    trainer.replica.load(state, round)
                trainer.replica.begin(round)
            self._is_loaded = True
        with stats.timed("map_partitions", round.number):
            self._feed(round)
        with stats.timed("aggregate", round.number):
            self._result = Result.merge(*(trainer.replica.finish() for trainer in self.trainers))
        return self._result

    def _feed(self, round: Round) -> None:
        """Feed the round's minibatches and wait for them. ``_furthest`` is then the last step before any stop."""
        self._furthest = round.start
        streams = [self._stream(loader, round) for loader in self._loaders]
        try:
            if any(map(_has_own_feeding, self.trainers)):
                for trainer, (minibatch, seconds) in zip(
                    cycle(self.trainers), chain.from_iterable(zip(*streams, strict=True))
                ):
                    if isinstance(minibatch, MultiDataSet):
                        trainer.feed_multi_data_set(minibatch, seconds * 1000)
                    else:
                        trainer.feed_data_set(minibatch, seconds * 1000)
            else:
                for trainer, stream in zip(self.trainers, streams, strict=True):
                    trainer.feed_stream(stream)
            for trainer in self.trainers:
                trainer.wait_until_idle()
        except Exception as error:
            self._errors.append(error)
        if self._errors:
            raise self._errors[0]  # The cause, and not what the others met when they were stopped.

    def _stream(self, loader: MinibatchReader, round: Round) -> Iterator[tuple[Rows, float]]:
        """Yield one trainer's minibatches.

        After a stop, all go as far as the furthest has, so none waits for another.
        """
        for minibatch, seconds in timed(
            loader.minibatches("train", round.epoch - 1, round.start, round.stop, empty=True)
        ):
            assert minibatch.position
            with self._step_lock:
                if minibatch.position.step > self._furthest and self.is_stopped:
                    return
                self._furthest = max(self._furthest, minibatch.position.step)
            yield minibatch, seconds

    def validate(self) -> Evaluation:
        def score(replica: Replica) -> Evaluation:
            own = replica.network.export()
            own = own._replace(parameters=own.parameters.copy())
            evaluation = replica.validate(self._committed.dense, self._shards[replica.worker])
            replica.network.load(own)  # A trainer that is not averaged goes on from its own values.
            return evaluation

        with ThreadPoolExecutor(len(self._replicas)) as pool:
            return reduce(Evaluation.merge, pool.map(score, self._replicas))


def _has_own_feeding(trainer: Trainer) -> bool:
    """Whether a trainer overrides how single minibatches are fed, and so must get them one by one."""
    return any(
        getattr(type(trainer), name) is not getattr(Trainer, name) for name in ("feed_data_set", "feed_multi_data_set")
    )
