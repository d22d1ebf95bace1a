"""What a tracker gets of a fit."""

from __future__ import annotations

from numbers import Real

from sparktrain.training.observers.callbacks import CallbackContext


def new_scalars(context: CallbackContext) -> list[tuple[str, float, int]]:
    """The name, value and step of the latest epoch's metrics and of its rounds'.

    Rounds are read at the epoch's end, because ``on_round_end`` would make barrier workers report after each one.
    """
    found = [(name, value, context.epoch) for name, value in context.metrics.items() if name != "epoch"]
    for each in context.rounds[context.state.get("rounds", 0) :]:
        found += [(f"round/{name}", each[name], each["round"]) for name in ("loss", "learning_rate") if name in each]
    context.state["rounds"] = context.round
    return [(name, float(value), step) for name, value, step in found if isinstance(value, Real)]
