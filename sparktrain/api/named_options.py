"""Either master from named options, as the command line and the estimators have them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from sparktrain.api.masters import ParameterAveragingTrainingMaster, ParameterServerTrainingMaster, SparkMaster
from sparktrain.optim.adaptive import Adam
from sparktrain.optim.base import Optimizer

_OF_AVERAGING = {"learning_rate", *(each.name for each in fields(ParameterAveragingTrainingMaster))}
_OF_SERVERS = {each.name for each in fields(ParameterServerTrainingMaster)}
OPTIONS = sorted(_OF_AVERAGING | _OF_SERVERS)


def make_master(given: Mapping[str, Any], *, has_servers: bool, misplaced: Callable[[str], str]) -> SparkMaster:
    """Takes the entries that are ``OPTIONS``. ``misplaced`` words the error for one that only the other master has."""
    options = {name: given[name] for name in OPTIONS if name in given}
    if others := [name for name in options if name not in (_OF_SERVERS if has_servers else _OF_AVERAGING)]:
        raise ValueError(misplaced(others[0]))
    if "learning_rate" in options:
        optimizer = options.get("optimizer", "auto")
        rate, optimizer = options.pop("learning_rate"), Adam() if optimizer == "auto" else optimizer
        options["optimizer"] = replace(optimizer, learning_rate=rate) if isinstance(optimizer, Optimizer) else optimizer
    return (ParameterServerTrainingMaster if has_servers else ParameterAveragingTrainingMaster)(**options)
