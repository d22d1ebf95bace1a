"""A ``HistoryRecommender`` as an ONNX graph, from histories to their best items."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain.data.columns.ports import plain
from sparktrain.data.symbolic import take
from sparktrain.errors import needing
from sparktrain.inference.predictor import Predictor
from sparktrain.inference.recommending.kinds import ByHistory
from sparktrain.models.history.questions import LONGEST_MEMORY, fading
from sparktrain.version import VERSION


def serialized(predictor: Predictor, k: int) -> bytes:
    """The inputs ``history`` and ``exclude`` have a padded row of items for each visitor."""
    with needing("onnx", "to_onnx"):
        from sparktrain.inference.serving.tracing import Graph

    graph, recommender = Graph(), ByHistory(predictor, k)
    network: Any = predictor.network()
    vectors, ids = network.item_vectors, recommender.item.ids_of()
    lookup = recommender.item.named_reader.graph_lookup(ids, is_bag=True)
    if lookup.obstacle:
        raise ValueError(f"Column {recommender.item.column!r} {lookup.obstacle}, which ONNX cannot express.")
    (_, example, meaning, _), rows = lookup.ports[0], {}
    for name in ("history", "exclude"):
        rows[name] = lookup.read(graph.input(name, example, ["rows", f"{name} length"], meaning))[0] + 1
    weights = (rows["history"] > 0).astype(np.float32)
    if predictor.encoder.order is not None:
        lags = weights.sum(axis=1, keepdims=True) - weights.cumsum(axis=1)
        weights = weights * fading(lags) * (lags < LONGEST_MEMORY).astype(np.float32)
    totals = weights.sum(axis=1, keepdims=True)
    users = network.user_vectors((weights[:, None] @ take(vectors, rows["history"]))[:, 0], totals)
    scores: Any = graph.node("Gemm", [users, vectors], np.zeros((len(example), len(vectors)), np.float32), transB=1)
    scores = np.where(totals == 0, np.r_[np.float32(0), recommender.shelf.shares], scores)
    left_out = rows["exclude"].scattered((rows["exclude"] > 0).astype(np.float32), len(vectors))
    left_out = left_out + (np.arange(len(vectors)) == 0).astype(np.float32)  # The unknown row is no item.
    scores = np.where(left_out > 0, np.float32(-np.inf), scores)
    best, places = scores.top(min(k, len(ids)))
    names = plain(ids)
    graph.output("items", take(np.r_[names[:1], names], places), ["rows"])
    graph.output("scores", best, ["rows"])
    return graph.model(producer_name="sparktrain", producer_version=VERSION).SerializeToString()
