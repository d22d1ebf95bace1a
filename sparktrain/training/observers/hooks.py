"""Users' code around each optimizer step."""

from __future__ import annotations

from typing import Any

from sparktrain.models.base import Network


class TrainingHook:
    """Runs on the workers, and may change the live minibatch or model.

    The minibatch is a ``DataSet`` or, with named features or labels, a ``MultiDataSet``.

    Each worker starts each round with a fresh copy of the hook, and a retried task runs it again. For noise that a
    retry repeats, draw from ``model.random``. For anything that must count once, use a ``TrainingListener``.
    """

    def pre_update(self, minibatch: Any, model: Network) -> None:
        """Called before the gradient is computed."""

    def post_update(self, minibatch: Any, model: Network) -> None:
        """Called after the optimizer's step."""
