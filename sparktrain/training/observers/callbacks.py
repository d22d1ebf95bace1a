"""Code that runs on the driver between rounds, and may end the fit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.serialization import storable
from sparktrain.training.journal import Journal, Metrics
from sparktrain.training.state import State

_BETTER_WHEN_HIGHER = ("accuracy", "auc", "f1", "precision", "recall", "r2", "ndcg")
_BETTER_WHEN_LOWER = ("loss", "rmse", "mae", "deviance")
_CLEARLY_WORSE = 0.005  # Of the first training loss. A validation loss near zero swings by multiples of itself.
OWN_KEY = "KeepBest"  # The key of the state of KeepBest, the one callback that a fit adds itself.


class CallbackContext:
    """Gives a callback the fit's progress, its own state, and the means to stop the fit."""

    def __init__(self, callbacks: Callbacks, key: str) -> None:
        self._callbacks, self._journal, self._key = callbacks, callbacks.journal, key

    @property
    def state(self) -> dict[str, Any]:
        """A dict of this callback's own for this fit. Checkpoints keep it, so give it JSON's types and arrays."""
        return self._journal.callback_states.setdefault(self._key, {})

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._journal.callback_states[self._key] = state

    @property
    def round(self) -> int:
        """The number of the latest round, from 1. It is 0 before the first."""
        return len(self._journal.rounds)

    @property
    def epoch(self) -> int:
        """The epoch of the latest round."""
        return self._journal.rounds[-1]["epoch"] if self._journal.rounds else 0

    @property
    def metrics(self) -> Metrics:
        """The record of the round or epoch that has just ended. What you add to it is kept."""
        return self._callbacks.metrics

    @property
    def history(self) -> list[Metrics]:
        return self._journal.history

    @property
    def rounds(self) -> list[Metrics]:
        return self._journal.rounds

    def model(self) -> Any:
        """Return the current model, to predict with or save. In ``on_fit_end``, it is the one that ``fit`` returns."""
        return self._callbacks.snapshot(self._journal.best_state if self._callbacks.has_ended else None)

    def stop(self, *, resumable: bool = False) -> None:
        """End the fit before the next round. Resuming it returns the same model or, if ``resumable``, trains on."""
        self._callbacks.is_stopped = True
        self._journal.is_ended |= not checks.flag("resumable", resumable)

    def mark_best(self, *, restore: bool = True) -> None:
        """Make this epoch ``fitted.best_epoch`` and, with ``restore``, have ``fit`` return the model as it stands."""
        self._journal.best_epoch = self.epoch
        self._journal.best_state = self.model().state if restore else None
        if self._key != OWN_KEY and OWN_KEY in self._journal.callback_states:
            self._journal.callback_states[OWN_KEY]["is_overruled"] = True


class Callback:
    """Runs your code on the driver between rounds. Override any of the methods.

    They are called on the callback itself and not on a copy, so it need not be picklable.

    Example:
        >>> class StopWhenGood(st.Callback):
        ...     def on_epoch_end(self, context):
        ...         if context.metrics["loss"] < 0.3:
        ...             context.stop()
        >>> rows = {"x": [1, 2, 8, 9] * 25, "label": ["low", "low", "high", "high"] * 25}
        >>> wrapper = st.ParallelWrapper(num_workers=2, callbacks=[StopWhenGood()], seed=0)
        >>> history = wrapper.fit(st.LogisticRegression(), rows, epochs=100).history
        >>> history[-2]["loss"] >= 0.3 > history[-1]["loss"]
        True
    """

    def on_fit_start(self, context: CallbackContext) -> None:
        """Called before the first round, or the first one after a resume."""

    def on_round_end(self, context: CallbackContext) -> None:
        """Called after each committed round."""

    def on_epoch_end(self, context: CallbackContext) -> None:
        """Called after each epoch and its validation."""

    def on_fit_end(self, context: CallbackContext) -> None:
        """Called once the fit has ended or was stopped, but not after an error."""

    def on_fit_error(self, context: CallbackContext) -> None:
        """Called in place of ``on_fit_end`` when an error or an interrupt ends the rounds."""


@storable
@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Callback):
    """Ends the fit once ``patience`` epochs in a row have not improved on the best one.

    Args:
        monitor: A key of the history's records.
        min_delta: An epoch improves only if it beats the best by more than this.
        mode: Whether the ``"min"`` or the ``"max"`` is best. ``"auto"`` knows it for sparktrain's own metrics.
        restore_best: Return the best epoch's model and not the last one's, also when the fit runs to its end.

    Example:
        >>> rows = {"x": [1, 2, 8, 9] * 25, "label": ["low", "low", "high", "high"] * 25}
        >>> stopping = st.EarlyStopping(monitor="val_accuracy", patience=2)
        >>> wrapper = st.ParallelWrapper(num_workers=2, callbacks=[stopping], seed=0)
        >>> fitted = wrapper.fit(st.LogisticRegression(), rows, validation=0.2, epochs=100)
        >>> len(fitted.history) - fitted.best_epoch
        2
    """

    monitor: str = "val_loss"
    patience: int = 3
    min_delta: float = 0.0
    mode: str = "auto"
    restore_best: bool = True

    def __post_init__(self) -> None:
        checks.instance("monitor", self.monitor, str, 'the name of a metric, such as "val_loss"')
        checks.whole_number("patience", self.patience, least=0)
        checks.number("min_delta", self.min_delta)
        checks.flag("restore_best", self.restore_best)
        checks.one_of("mode", self.mode, ["auto", "min", "max"])
        if self.mode == "auto" and not self.monitor.endswith(_BETTER_WHEN_HIGHER + _BETTER_WHEN_LOWER):
            known = [f"val_{metric}" for metric in _BETTER_WHEN_HIGHER + _BETTER_WHEN_LOWER]
            raise ValueError(
                f"monitor={self.monitor!r} is not one of sparktrain's metrics.{checks.closest(self.monitor, known)} "
                'For one of your own, pass mode="min" or "max".'
            )

    def on_fit_start(self, context: CallbackContext) -> None:
        if not context.round:
            context.state.update(settings=asdict(self), best=None, waited=0)
        elif (earlier := context.state.get("settings")) != asdict(self):
            had = "no EarlyStopping" if earlier is None else repr(EarlyStopping(**earlier))
            raise ValueError(f"The checkpoint's fit had {had}, but this one has {self!r}. Resume with the same.")
        self._stop_if_out_of_patience(context)

    def on_epoch_end(self, context: CallbackContext) -> None:
        if self.monitor not in context.metrics:
            raise ValueError(
                f"EarlyStopping monitors {self.monitor!r}, but an epoch has only "
                f"{checks.listing(list(context.metrics))}. Pass one of those as monitor."
            )
        is_max = self.mode == "max" or (self.mode == "auto" and self.monitor.endswith(_BETTER_WHEN_HIGHER))
        value, best = float(context.metrics[self.monitor]), context.state["best"]
        if not math.isnan(value) and (best is None or (value - best if is_max else best - value) > self.min_delta):
            context.state.update(best=value, waited=0)
            context.mark_best(restore=self.restore_best)
        else:
            context.state["waited"] += 1
        self._stop_if_out_of_patience(context)

    def _stop_if_out_of_patience(self, context: CallbackContext) -> None:
        if context.state["waited"] >= max(self.patience, 1):
            context.stop()


@dataclass(frozen=True)
class KeepBest(Callback):
    """Makes the fit return the last epoch whose validation loss is at most ``1 + tolerance`` times the lowest.

    Where the loss ``is_noisy``, as that of a few stretches of time is, a later epoch also wins within the noise of the
    curve. It does nothing more once another callback has called ``mark_best``.

    With a ``patience``, it ends the fit once that many epochs in a row have been clearly worse than the best.
    """

    tolerance: float = 0.0
    is_noisy: bool = False
    patience: int = 0

    def on_fit_start(self, context: CallbackContext) -> None:
        context.state.setdefault("is_overruled", False)

    def on_epoch_end(self, context: CallbackContext) -> None:
        losses = np.array([record["val_loss"] for record in context.history[context.state.get("passed_over", 0) :]])
        noise = 2 * np.median(np.abs(np.diff(losses, 2))) if self.is_noisy and len(losses) > 2 else 0.0
        if context.state["is_overruled"]:
            return
        latest, best = losses[-self.patience :], losses.min()
        if losses[-1] <= best * (1 + self.tolerance) + noise:
            context.mark_best()
        elif self.patience and latest.min() > best + _CLEARLY_WORSE * abs(context.history[0]["loss"]) + noise:
            context.stop()


def require_validation_if_monitored(callbacks: Sequence[Callback], *, validates: bool) -> None:
    for callback in callbacks:
        if isinstance(callback, EarlyStopping) and callback.monitor.startswith("val_") and not validates:
            raise ValueError(
                f"EarlyStopping monitors {callback.monitor!r}, but the fit has no validation rows. "
                'Pass validation=0.1 or a table to fit, or use monitor="loss".'
            )


def state_keys(callbacks: Sequence[Callback]) -> list[str]:
    """Return the key of each callback's state in a checkpoint: its class's name, numbered from the second one on."""
    seen, keys = Counter[str](), []
    for name in (type(callback).__name__ for callback in callbacks):
        seen[name] += 1
        keys.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return keys


class Callbacks:
    """One fit's callbacks, each with its context."""

    def __init__(
        self, callbacks: Sequence[Callback], journal: Journal, snapshot: Callable[[State | None], object]
    ) -> None:
        self.journal, self.snapshot = journal, snapshot
        self.metrics: Metrics = {}
        self.is_stopped, self.has_ended = journal.is_ended, False
        contexts = [CallbackContext(self, key) for key in state_keys(callbacks)]
        self._pairs = list(zip(callbacks, contexts, strict=True))
        self.watch_rounds = any(type(callback).on_round_end is not Callback.on_round_end for callback in callbacks)

    def call(self, method: str, metrics: Metrics) -> None:
        self.metrics, self.has_ended = metrics, method == "on_fit_end"
        for callback, context in self._pairs:
            getattr(callback, method)(context)
