"""Train huge sparse linear models through a parameter server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sparktrain.algorithms.parameter_server.rules import FTRL, AdaGradUpdater, SGDUpdater
from sparktrain.algorithms.parameter_server.updater import ModelUpdater
from sparktrain.errors import needing

if TYPE_CHECKING:
    from sparktrain.api.masters import ParameterServerTrainingMaster

__all__ = ["FTRL", "AdaGradUpdater", "ModelUpdater", "ParameterServerTrainingMaster", "SGDUpdater"]


def __getattr__(name: str) -> Any:
    """Import pyspark only when it is needed, so that an updater can be used and tested without it."""
    if name != "ParameterServerTrainingMaster":
        raise AttributeError(f"module 'sparktrain.paramserver' has no attribute {name!r}")
    with needing("pyspark", "Training"):
        from sparktrain.api.masters import ParameterServerTrainingMaster
    return ParameterServerTrainingMaster
