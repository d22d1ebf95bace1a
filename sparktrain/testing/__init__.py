"""Helpers for tests of code that uses sparktrain. The pytest fixture ``sparktrain_spark`` needs no import."""

from sparktrain.testing.checks import HookRun, check_gradient, run_hook
from sparktrain.testing.session import local_session

__all__ = ["HookRun", "check_gradient", "local_session", "run_hook"]
