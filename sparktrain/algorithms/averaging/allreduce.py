"""Parameter averaging among the workers: each merges and commits one slice, and then all share their slices."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.algorithms.averaging.bfloat16 import from_bfloat16, to_bfloat16
from sparktrain.algorithms.averaging.slices import SlicedMatrices, bounds, joined, joined_tables, sliced, sliced_tables
from sparktrain.algorithms.averaging.transfer import Packed
from sparktrain.algorithms.peers import Means, Peer, PeerAlgorithm, PeerContext
from sparktrain.errors import DivergenceError
from sparktrain.mesh.wire import message
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.row_changes import ChangedRows, RowChanges
from sparktrain.training.schedule import Round
from sparktrain.training.state import State
from sparktrain.training.tables import Tables
from sparktrain.training.worker import Replica

_SLICED = ("parameters", "updater_state", "buffers")
_OWNED = (*_SLICED, "outer_state", "fallback")
_NARROWED = ("parameters", "updater_state")  # Buffers are few, and may be infinite.
_ROUNDS_BETWEEN_EXACT_ONES = 32


@message
@dataclass(frozen=True, eq=False)
class ResultSlice:
    """What one worker's result holds for the peer that owns a slice."""

    rows: int
    score: float
    opening_score: float
    counters: np.ndarray | None
    diverged: Sequence[tuple[int, int, str]]
    arrays: dict[str, np.ndarray]
    changed_rows: dict[str, ChangedRows]
    packed: Packed  # Under a ``Transfer``, it stands for the parameters and the optimizer's state.


@dataclass(frozen=True, kw_only=True)
class Allreduce(PeerAlgorithm[State]):
    averaging: Averaging
    is_narrow: bool  # Changes travel as bfloat16.
    reports_means: bool  # A listener on the driver wants each round's arrays.

    @property
    def rounds_at_once(self) -> int:
        return 1 if self.reports_means else super().rounds_at_once

    def peer(self, context: PeerContext, part: State) -> Peer[State]:
        return _Reducer(self, context, part)

    def split(self, state: State, size: int) -> list[State]:
        arrays = {name: sliced(getattr(state, name), size) for name in _OWNED}
        arrays["tables"] = sliced_tables(state.tables, size)
        return [replace(state, **{name: each[rank] for name, each in arrays.items()}) for rank in range(size)]

    def join(self, parts: Sequence[State]) -> State:
        arrays = {name: joined([getattr(part, name) for part in parts]) for name in _OWNED}
        return replace(parts[0], **arrays, tables=joined_tables([part.tables for part in parts]))

    def largest_message(self, state: State) -> int:
        tables = sum(each.values.nbytes + 16 * len(each.keys) for each in state.tables)
        return tables + 64 * state.parameters.size + 8 * (state.buffers.size + state.counters.size)

    def complete(self, result: Result, means: Sequence[Means]) -> Result:
        if not (self.reports_means and result.rows):
            return result
        whole = {name: joined([each[name] for each in means]) for name in _SLICED}
        return result.with_arrays(**whole, counters=means[0]["counters"])

    def can_restart_after(self, round: Round) -> bool:
        """Such a round travels as float32, and so leaves no rounding error to carry on."""
        ends_epoch = round.stop == self.averaging.schedule.steps_per_epoch
        return not self.is_narrow or ends_epoch or round.number % _ROUNDS_BETWEEN_EXACT_ONES == 0


class _Reducer(Peer[State]):
    """``_own`` is this worker's slice of the true state, and ``_shared`` is the whole as every worker knows it.

    They differ under a ``Transfer``, and with bfloat16, where each side sends what the other still lacks.
    Every worker has the whole row tables. It merges the changes to its own range of rows, and shares those rows.
    """

    def __init__(self, allreduce: Allreduce, context: PeerContext, own: State) -> None:
        self._allreduce, self._context, self._own = allreduce, context, replace(own, tables=())
        self._replica = Replica(context.job, context.worker, context.gpu)
        self._loader = self._replica.loader(context.shards) if len(context.shards["train"]) else None
        self._transfer = allreduce.averaging.transfer
        whole = self._whole(own.for_workers())
        self._shared, self._tables = replace(whole, tables=()), Tables.of(whole.tables)
        self._replica.follow(self._tables)
        matrices = SlicedMatrices(allreduce.averaging.matrices, context, len(self._shared.parameters))
        self._averaging = replace(allreduce.averaging, matrices=matrices)
        self._unsent: np.ndarray | None = None  # What rounding has so far cut from this worker's changes.

    def train(self, round: Round) -> tuple[Result, Means]:
        stats, context, began = SparkTrainingStats(), self._context, time.time()
        start, merged = self._averaging.attempt(self._own, round, partial(self._run, round, stats))
        with stats.timed("process_params", round.number, context.worker), np.errstate(all="ignore"):
            own: State | str
            try:
                own = self._for_slice(merged).commit(start, merged, round)
            except DivergenceError as error:
                own = str(error)
        with stats.timed("all_gather", round.number, context.worker):
            self._gather(own, self._is_exact(round))
            if self._tables.arrays:
                rows = context.node.share(self._tables.moved(merged.row_changes), context.size)
                self._tables.commit([table for each in rows for table in each])
        stats.add("total", began, time.time() - began, round.number, context.worker)
        means = (
            {name: getattr(merged, name) for name in (*_SLICED, "counters")} if self._allreduce.reports_means else {}
        )
        result = self._result.merge(Result(training_stats=stats))
        result.notes = merged.notes
        return result, means

    def _run(self, round: Round, stats: SparkTrainingStats, start: State) -> Result:
        """Train from the state of which ``start`` is a slice, and give that slice of all the workers' result."""
        worker, self._result = self._context.worker, Result()
        if start is not self._own:  # The round is run again.
            self._gather(start, is_exact=True)
            self._unsent = None
        if self._loader is not None:
            with stats.timed("model_init", round.number, worker):
                self._replica.load(self._shared, round)
            self._result = self._replica.train(round, self._loader)
        with stats.timed("reduce_scatter", round.number, worker), np.errstate(all="ignore"):
            slices = self._context.node.swap(self._sliced(self._result, self._is_exact(round)))
        with stats.timed("process_params", round.number, worker), np.errstate(all="ignore"):
            merged = Result.merge(*map(self._to_result, slices))
            changes = [(each.rows, each.packed) for each in slices if each.rows]
            return self._transfer.completed(merged, start, changes) if self._transfer else merged

    def _is_exact(self, round: Round) -> bool:
        lacks_state = self._shared.updater_state is None and self._context.job.averaged_slots > 0
        return lacks_state or self._allreduce.can_restart_after(round)

    def _sliced(self, result: Result, is_exact: bool) -> list[ResultSlice]:
        """For each worker, its slice of this worker's result."""
        arrays = result.own_arrays()
        if arrays and self._allreduce.is_narrow:
            arrays |= self._as_changes(arrays, is_exact)
        if is_exact:
            self._unsent = None
        packed: list[Packed] = [{}] * self._context.size
        if arrays and self._transfer:
            change, slots = arrays.pop("parameters") - self._shared.parameters, arrays.pop("updater_state", None)
            pairs = zip(sliced(change, len(packed)), sliced(slots, len(packed)), strict=True)
            sender = self._shared.updater_steps, 1 + self._context.worker
            packed = [self._transfer.of_change(*each, *sender) for each in pairs]
        slices = {name: sliced(array, self._context.size) for name, array in arrays.items()}
        owned = ({name: each[rank] for name, each in slices.items()} for rank in range(self._context.size))
        scores = result.score, result.opening_score
        changed: list[dict[str, ChangedRows]] = [{} for _ in range(self._context.size)]
        for name, each in result.row_changes.items():
            for own, span in zip(changed, bounds(len(self._tables.arrays[name][0]), len(changed)), strict=True):
                own[name] = each.total.between(*span)
        common = result.rows, *scores, result.counters, result.diverged
        return [ResultSlice(*common, *each) for each in zip(owned, changed, packed, strict=True)]

    def _as_changes(self, arrays: dict[str, np.ndarray], is_exact: bool) -> dict[str, np.ndarray]:
        change = arrays["parameters"] - self._shared.parameters
        if self._unsent is not None:
            change += self._unsent
        if is_exact:
            return {"parameters": change}
        sent = {"parameters": to_bfloat16(change)}
        self._unsent = change - from_bfloat16(sent["parameters"])
        if "updater_state" in arrays:
            sent["updater_state"] = to_bfloat16(arrays["updater_state"] - self._mergeable(self._shared.updater_state))
        return sent

    def _to_result(self, sent: ResultSlice) -> Result:
        parameters, state, buffers = map(sent.arrays.get, _SLICED)
        if self._allreduce.is_narrow and parameters is not None:
            parameters = self._own.parameters + (from_bfloat16(parameters) if _is_narrow(parameters) else parameters)
            if _is_narrow(state):
                state = self._mergeable(self._own_slice(self._shared.updater_state)) + from_bfloat16(state)
        result = Result(
            rows=sent.rows,
            score=sent.score,
            opening_score=sent.opening_score,
            parameters=parameters,
            updater_state=state,
            buffers=buffers,
            counters=sent.counters,
            diverged=((step, worker, what) for step, worker, what in sent.diverged),
        )
        result.row_changes = {name: RowChanges([each]) for name, each in sent.changed_rows.items()}
        return result

    def _for_slice(self, merged: Result) -> Averaging:
        """The outer optimizer's ``clip_norm`` is for the whole change, so each slice gets its share of it."""
        averaging = self._averaging
        outer = averaging.outer_optimizer
        if outer.clip_norm is None or not merged.rows:
            return averaging
        own = float(np.square(self._own.parameters - merged.parameters).sum())
        whole = sum(self._context.node.share(own, self._context.size))
        share = outer.clip_norm * math.sqrt(own / whole) if 0 < own <= whole < math.inf else None
        return replace(averaging, outer_optimizer=replace(outer, clip_norm=share))

    def _gather(self, own: State | str, is_exact: bool) -> None:
        """A worker whose slice diverged shares the error's text, so that none commits."""
        sent = own
        narrow = [] if is_exact else [name for name in _NARROWED if getattr(self._shared, name) is not None]
        if isinstance(own, State):
            lacking = {name: getattr(own, name) - self._own_slice(getattr(self._shared, name)) for name in narrow}
            changes: dict[str, Any] = {name: to_bfloat16(change) for name, change in lacking.items()}
            sent = replace(own.for_workers(), **changes)
        whole = self._whole(sent)
        assert isinstance(own, State)
        moved = {name: getattr(self._shared, name) + from_bfloat16(getattr(whole, name)) for name in narrow}
        self._own, self._shared = own, replace(whole, **moved)

    def _whole(self, own: State | str) -> State:
        """Share a slice, and join those of all workers."""
        transfer, packed = self._transfer, {}
        if transfer and isinstance(own, State):
            packed, own = transfer.of_state(own), replace(own, parameters=own.parameters[:0], updater_state=None)
        parts: list[Any] = self._context.node.share([own, packed], self._context.size)
        states: list[Any] = [part for part, _ in parts]
        for error in (each for each in states if isinstance(each, str)):
            raise DivergenceError(error)
        return self._allreduce.join([transfer.unpacked(*each) for each in parts] if transfer else states)

    def _own_slice(self, array: np.ndarray | None) -> Any:
        return sliced(array, self._context.size)[self._context.node.rank]

    def _mergeable(self, state: Any) -> np.ndarray:
        return self._allreduce.averaging.optimizer.to_mergeable(state)

    def validate(self) -> Evaluation:
        return self._replica.validate(self._shared, self._context.shards)

    def snapshot(self) -> State:
        own = sliced_tables(self._tables.snapshot(), self._context.size)[self._context.node.rank]
        return replace(self._own, tables=own)


def _is_narrow(array: np.ndarray | None) -> TypeGuard[np.ndarray]:
    return array is not None and array.dtype == np.uint16
