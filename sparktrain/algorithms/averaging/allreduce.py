"""Parameter averaging among the workers: each merges and commits one slice, and then all share their slices."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np

from sparktrain.algorithms.averaging.bfloat16 import to_bfloat16, widened
from sparktrain.algorithms.peers import Member, PeerContext, Scheme
from sparktrain.errors import DivergenceError
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Plan, Round
from sparktrain.training.state import State, commit
from sparktrain.training.worker import Replica

_SLICED = ("parameters", "updater_state", "buffers")
_NARROWED = ("parameters", "updater_state")  # Buffers are few, and may be infinite.
_ROUNDS_BETWEEN_EXACT_ONES = 32


@dataclass(frozen=True, kw_only=True)
class Allreduce(Scheme):
    steps_per_epoch: int
    is_narrow: bool  # Changes travel as bfloat16.
    reports_means: bool  # A listener on the driver wants each round's arrays.

    @property
    def rounds_at_once(self) -> int:  # type: ignore[override]
        return 1 if self.reports_means else Scheme.rounds_at_once

    def member(self, seat: PeerContext, part: State) -> Member:
        return _Reducer(self, seat, part)

    def split(self, state: State, size: int) -> list[State]:
        arrays = {name: _slices(getattr(state, name), size) for name in (*_SLICED, "outer_state")}
        return [replace(state, **{name: each[rank] for name, each in arrays.items()}) for rank in range(size)]

    def join(self, parts: Sequence[State]) -> State:
        names = (*_SLICED, "outer_state")
        return replace(parts[0], **{name: _joined([getattr(part, name) for part in parts]) for name in names})

    def largest_message(self, state: State) -> int:
        return 64 * state.parameters.size + 8 * (state.buffers.size + state.counters.size)

    def complete(self, result: Result, extras: Sequence[Any]) -> Result:
        if not (self.reports_means and result.rows):
            return result
        means = {name: _joined([each[name] for each in extras]) for name in _SLICED}
        return result.with_arrays(**means, counters=extras[0]["counters"])

    def can_restart_after(self, round: Round) -> bool:
        """Such a round travels as float32, and so leaves no rounding error to carry on."""
        return (
            not self.is_narrow or round.stop == self.steps_per_epoch or round.number % _ROUNDS_BETWEEN_EXACT_ONES == 0
        )


class _Reducer(Member):
    """``_own`` is this worker's slice of the true state, and ``_shared`` is the whole as every worker knows it.

    They differ only with 16-bit transfer. Each side then sends what the other still lacks, so no error builds up.
    """

    def __init__(self, scheme: Allreduce, seat: PeerContext, own: State) -> None:
        self._scheme, self._seat, self._own, self._plan = scheme, seat, own, seat.job.plan
        self._replica = Replica(seat.job, seat.worker, seat.gpu)
        self._loader = self._replica.loader(seat.shards) if len(seat.shards["train"]) else None
        self._shared = scheme.join(seat.node.share(own.for_workers(), seat.size))
        self._unsent: np.ndarray | None = None  # What rounding has so far cut from this worker's changes.

    def train(self, round: Round) -> tuple[Result, Any]:
        stats, seat, is_exact = SparkTrainingStats(), self._seat, self._scheme.can_restart_after(round)
        is_exact = is_exact or (self._shared.updater_state is None and self._plan.averaged_slots > 0)
        began, result = time.time(), Result()
        if self._loader is not None:
            with stats.timed("model_init", round.number, seat.worker):
                self._replica.load(self._shared, round)
            result = self._replica.train(round, self._loader)
        with stats.timed("reduce_scatter", round.number, seat.worker), np.errstate(all="ignore"):
            pieces = seat.node.swap(self._pieces(result, is_exact))
        with stats.timed("process_params", round.number, seat.worker), np.errstate(all="ignore"):
            merged = Result.merge(*map(self._to_result, pieces))
            own: State | str
            try:
                own = commit(self._own, merged, self._plan_for_slice(merged), round)
            except DivergenceError as error:
                own = str(error)
        with stats.timed("all_gather", round.number, seat.worker):
            self._gather(own, is_exact)
        stats.add("total", began, time.time() - began, round.number, seat.worker)
        means = {name: getattr(merged, name) for name in (*_SLICED, "counters")} if self._scheme.reports_means else None
        return result.merge(Result(training_stats=stats)), means

    def _pieces(self, result: Result, is_exact: bool) -> list[dict[str, Any]]:
        """For each worker, its slice of this worker's result."""
        arrays = result.own_arrays()
        if arrays and self._scheme.is_narrow:
            arrays |= self._as_changes(arrays, is_exact)
        if is_exact:
            self._unsent = None
        slices = {name: _slices(array, self._seat.size) for name, array in arrays.items()}
        common = {"rows": result.rows, "score": result.score, "counters": result.counters, "diverged": result.diverged}
        return [{**common, **{name: each[rank] for name, each in slices.items()}} for rank in range(self._seat.size)]

    def _as_changes(self, arrays: dict[str, np.ndarray], is_exact: bool) -> dict[str, np.ndarray]:
        change = arrays["parameters"] - self._shared.parameters
        if self._unsent is not None:
            change += self._unsent
        if is_exact:
            return {"parameters": change}
        sent = {"parameters": to_bfloat16(change)}
        self._unsent = change - widened(sent["parameters"])
        if "updater_state" in arrays:
            sent["updater_state"] = to_bfloat16(arrays["updater_state"] - self._mergeable(self._shared.updater_state))
        return sent

    def _to_result(self, piece: dict[str, Any]) -> Result:
        if self._scheme.is_narrow and piece["rows"]:
            change, state = piece["parameters"], piece.get("updater_state")
            piece = {**piece, "parameters": self._own.parameters + (widened(change) if _is_narrow(change) else change)}
            if _is_narrow(state):
                piece["updater_state"] = self._mergeable(self._own_slice(self._shared.updater_state)) + widened(state)
        return Result(**{**piece, "diverged": map(tuple, piece["diverged"])})

    def _plan_for_slice(self, merged: Result) -> Plan:
        """The outer optimizer's ``clip_norm`` is for the whole change, so each slice gets its share of it."""
        outer = self._plan.outer_optimizer
        if outer.clip_norm is None or not merged.rows:
            return self._plan
        own = float(np.square(self._own.parameters - merged.parameters).sum())
        whole = sum(self._seat.node.share(own, self._seat.size))
        share = outer.clip_norm * math.sqrt(own / whole) if 0 < own <= whole < math.inf else None
        return replace(self._plan, outer_optimizer=replace(outer, clip_norm=share))

    def _gather(self, own: State | str, is_exact: bool) -> None:
        """A worker whose slice diverged shares the error's text, so that none commits."""
        message: Any = own if isinstance(own, str) else own.for_workers()
        narrow = [] if is_exact else [name for name in _NARROWED if getattr(self._shared, name) is not None]
        if isinstance(own, State):
            lacking = {name: getattr(own, name) - self._own_slice(getattr(self._shared, name)) for name in narrow}
            message = replace(message, **{name: to_bfloat16(change) for name, change in lacking.items()})
        parts = self._seat.node.share(message, self._seat.size)
        for part in parts:
            if isinstance(part, str):
                raise DivergenceError(part)
        assert isinstance(own, State)
        whole = self._scheme.join(parts)
        moved = {name: getattr(self._shared, name) + widened(getattr(whole, name)) for name in narrow}
        self._own, self._shared = own, replace(whole, **moved)

    def _own_slice(self, array: np.ndarray | None) -> Any:
        return _slices(array, self._seat.size)[self._seat.node.rank]

    def _mergeable(self, state: Any) -> np.ndarray:
        return self._plan.optimizer.to_mergeable(state)

    def validate(self) -> Evaluation:
        return self._replica.validate(self._shared, self._seat.shards)

    def snapshot(self) -> State:
        return self._own


def _is_narrow(array: np.ndarray | None) -> TypeGuard[np.ndarray]:
    return array is not None and array.dtype == np.uint16


def _slices(array: np.ndarray | None, size: int) -> list[Any]:
    """Views along the last axis."""
    if array is None:
        return [None] * size
    return [
        array[..., start:stop] for start, stop in pairwise(array.shape[-1] * rank // size for rank in range(size + 1))
    ]


def _joined(slices: list[Any]) -> Any:
    return None if slices[0] is None else np.concatenate(slices, axis=-1)
