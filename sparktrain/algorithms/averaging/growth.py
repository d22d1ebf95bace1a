"""Carrying an earlier fit's state over to the encoding of a warm start, so that its predictions do not jump."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sparktrain.algorithms.base import Problem
from sparktrain.data.columns.categories import CategoryColumn
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.models.base import named_views
from sparktrain.models.change import rows_from
from sparktrain.models.row_table import RowTable
from sparktrain.optim.base import Optimizer
from sparktrain.training.state import State


def grown(state: State, earlier: TrainedModel, problem: Problem, optimizer: Optimizer) -> State:
    """A new flag's weights are zero, as it set none before. A new id starts from the unknown row."""
    sizes = {ids.column: len(ids.counts) for ids in problem.signature.ids} | problem.model.table_sizes
    tables, change = [_longer(table, sizes[table.name]) for table in state.tables], problem.change
    if change is None or (found := problem.model.rows_of_features(change)) is None:
        return replace(state, tables=tables)
    (matrix, places), network = found, replace(state, tables=()).network(earlier.model, earlier.signature)
    before = dict(network.named_parameters)
    named = before | {matrix: rows_from(before[matrix], places)}
    problem.model.carry(named, earlier.model, change)

    def moved(slot: np.ndarray, initial: float) -> np.ndarray:
        """The optimizer's state follows its parameters, and starts anew for any that have another shape."""
        own = named_views(slot, {name: values.shape for name, values in before.items()})
        own[matrix] = rows_from(own[matrix], places, initial)
        parts = (
            own[name] if own[name].shape == new.shape else np.full_like(new, initial) for name, new in named.items()
        )
        return np.concatenate(list(parts), axis=None)

    edges = np.cumsum([0, *(span.flags for span in change.before.spans)])
    for number, column in enumerate(earlier.encoder.given_features):
        if change.now.spans[number].ids and isinstance(column, CategoryColumn):
            table = _of_flags(column, before[matrix][edges[number] : edges[number + 1]])
            tables.append(_longer(table, sizes[table.name]))
    slots, initial = state.updater_state, optimizer.initial_state(np.zeros(1, np.float32)).ravel()
    if slots is not None and len(slots):
        slots = np.stack(list(map(moved, slots, initial)))
    parameters = np.concatenate(list(named.values()), axis=None)
    return replace(
        state, parameters=parameters, updater_state=slots if slots is None or len(slots) else None, tables=tables
    )


def _of_flags(column: CategoryColumn, vectors: np.ndarray) -> RowTable:
    """For categories that have become ids. Null's vector, if it had one, becomes the unknown row."""
    assert column.categories is not None
    is_null = column.categories.is_null().to_numpy(zero_copy_only=False)
    vectors = vectors[: len(is_null)]  # A column without categories has one all the same.
    return RowTable.whole(column.column, np.vstack([vectors[is_null].sum(axis=0), vectors[~is_null]]))


def _longer(table: RowTable, rows: int) -> RowTable:
    values, (squares,) = table.values, table.optimizer_states
    if rows == len(values):
        return table
    new = np.broadcast_to(values[UNKNOWN], (rows - len(values), values.shape[1]))
    return RowTable.whole(table.name, np.vstack([values, new]), np.pad(squares, (0, len(new))))
