"""What the servers can take up from an earlier fit, which is known by its ``config``."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from sparktrain.algorithms.parameter_server.keyed import KeyedUpdater, Snapshot
from sparktrain.algorithms.parameter_server.updater import ModelUpdater
from sparktrain.models.row_table import RowTable
from sparktrain.serialization import serialize


def had_same(config: Mapping[str, object], updater: ModelUpdater, *settings: str) -> bool:
    """Whether the earlier fit's updater was of this class, with the same reduction and those settings."""
    before, now = (
        [each.get(name) for name in ("type", "reduction", *settings)] if isinstance(each, dict) else each
        for each in (config.get("updater"), serialize(updater, {}, strict=False))
    )
    return before == now


def snapshot(updater: KeyedUpdater, table: RowTable, config: Mapping[str, object]) -> Snapshot:
    """For all keys: the table's weights, and as much of their history as means the same to this updater."""
    whole = updater.pooled(table.optimizer_states) if had_same(config, updater) else None
    if whole is None or not had_same(config, updater, "alpha", "beta", "l2"):  # FTRL's weights follow from these.
        return updater.with_weights(whole, table.keys.astype(np.int64), table.values)
    return whole
