"""How a round travels in about a fifth of the bytes, under ``transfer_dtype="int8"``.

Workers get the parameters in 16 bits, and return in 8 their change from what they got. The true parameters stay in
float32 where they are committed. Nothing is carried from round to round, so a retried round gives the same bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparktrain.algorithms.averaging import quantizing
from sparktrain.optim.base import Optimizer
from sparktrain.randomness import generator
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Schedule
from sparktrain.training.state import State

Packed = dict[str, np.ndarray]
_BYTES = {"rebuilt": 0, "linear": 1, "logarithmic": 1, "exact": 4}


@dataclass(frozen=True)
class Transfer:
    slots: Sequence[str]  # How each slot of the optimizer's state travels.

    @classmethod
    def of(cls, optimizer: Optimizer, outer: Optimizer, schedule: Schedule, *, sends_state: bool) -> Transfer:
        """A momentum that fades well within a round is rebuilt. An outer one makes up for more of its absence."""
        slots = ["exact"] * optimizer.slots * sends_state
        if slots and type(optimizer).__module__.startswith("sparktrain."):  # A subclass may have another rule.
            steps = min(schedule.steps_per_round, schedule.steps_per_epoch)
            if (decay := optimizer.momentum_decay) is not None:
                slots[0] = "rebuilt" if steps * (1 - decay) >= (1 if outer.slots else 4) else "linear"
            if optimizer.keeps_squares:
                slots[-1] = "logarithmic"
        return cls(slots)

    @property
    def result_bytes(self) -> float:
        """For each parameter."""
        return 1 + sum(_BYTES[each] for each in self.slots)

    def of_state(self, state: State) -> Packed:
        return self._packed(state.parameters, np.int16, state.updater_state, state.updater_steps, 0)

    def of_result(self, result: Result, start: State, worker: int) -> Packed:
        """One worker's, which trained from that state."""
        arrays = result.own_arrays()
        change = arrays["parameters"] - start.parameters
        return self.of_change(change, arrays.get("updater_state"), start.updater_steps, 1 + worker)

    def of_change(self, change: np.ndarray, slots: np.ndarray | None, steps: int, sender: int) -> Packed:
        return self._packed(change, np.int8, slots, steps, sender)

    def _packed(
        self, values: np.ndarray, dtype: type[np.signedinteger], slots: np.ndarray | None, steps: int, sender: int
    ) -> Packed:
        parts: dict[str, Sequence[np.ndarray]] = {"parameters": quantizing.linear(values, dtype)}
        for slot, (kind, own) in enumerate(zip(self.slots, () if slots is None else slots, strict=False)):
            if kind == "logarithmic":
                parts[str(slot)] = quantizing.logarithmic(own, generator(0, "transfer", round=steps, worker=sender))
            elif kind != "rebuilt":
                parts[str(slot)] = quantizing.linear(own, np.int8) if kind == "linear" else [own]
        return {name + end: array for name, each in parts.items() for end, array in zip(("", "/"), each, strict=False)}

    def mean(self, weighted: Sequence[tuple[int, Packed]]) -> tuple[np.ndarray, np.ndarray | None]:
        """The parameters or their change, and the optimizer's state, weighted by rows and added in this order."""
        first, rows = weighted[0][1], sum(own for own, _ in weighted)
        values = np.zeros(len(first["parameters"]), np.float32)
        slots = np.zeros((len(self.slots), len(values)), np.float32)
        for own, packed in weighted:
            for name, total in (("parameters", values), *((str(slot), each) for slot, each in enumerate(slots))):
                if f"{name}/" in packed:
                    quantizing.add_to(total, packed[name], packed[f"{name}/"], own / rows)
                elif name in packed:
                    total += packed[name] * np.float32(own / rows)
        return values, slots if any(str(slot) in first for slot in range(len(slots))) else None

    def unpacked(self, state: State, packed: Packed) -> State:
        """``state`` has all else."""
        parameters, slots = self.mean([(1, packed)])
        return replace(state, parameters=parameters, updater_state=slots)

    def completed(self, result: Result, start: State, weighted: Sequence[tuple[int, Packed]]) -> Result:
        """The merged result, which came ``without_vectors``, with the means of those changes."""
        if not weighted:
            return result
        parameters, slots = self.mean(weighted)
        parameters += start.parameters
        return result.with_arrays(
            counters=result.counters, buffers=result.buffers, parameters=parameters, updater_state=slots
        )


def without_vectors(result: Result) -> Result:
    return result.with_arrays(counters=result.counters, buffers=result.own_arrays().get("buffers"))


class PackedResult(NamedTuple):
    """Some workers' results on their way up a tree of merges."""

    result: Result
    changes: dict[tuple[int, ...], tuple[int, Packed]]  # The rows and the mean change of each set of workers.

    @property
    def weighted(self) -> list[tuple[int, Packed]]:
        return [each for _, each in sorted(self.changes.items()) if each[0]]


def merged(
    transfer: Transfer, groups: Sequence[Sequence[int]], steps: int, one: PackedResult, other: PackedResult
) -> PackedResult:
    """Changes are averaged and packed again only for a whole group, the smaller groups first.

    So the rounding is the same in whatever order the workers come, and wherever some of them had to run again.
    """
    changes = {**one.changes, **other.changes}
    for group in map(tuple, groups):
        members = sorted(each for each in changes if set(each) <= set(group))
        if len(members) > 1 and sum(map(len, members)) == len(group):
            weighted = [each for each in map(changes.pop, members) if each[0]]
            packed = transfer.of_change(*transfer.mean(weighted), steps, 2**20 + group[0]) if weighted else {}
            changes[group] = sum(rows for rows, _ in weighted), packed
    return PackedResult(one.result.merge(other.result), changes)
