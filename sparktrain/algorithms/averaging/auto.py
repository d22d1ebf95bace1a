"""What ``"auto"`` chooses. Each rule reads sizes and never timings, so that a seed reproduces the model."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from sparktrain.algorithms.base import Problem
from sparktrain.models.factorization import MatrixFactorization
from sparktrain.optim.adaptive import Adam, AdamW
from sparktrain.optim.base import Optimizer
from sparktrain.optim.muon import Muon
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.optim.schedules import CosineDecay, LinearDecay, WarmUp
from sparktrain.optim.sgd import SGD
from sparktrain.training.schedule import Schedule

_FEWEST_WORKERS_FOR_MUON, _FEWEST_ROUNDS_FOR_MUON = 3, 16
_FEWEST_PARAMETERS_TO_COMPRESS = 4_000_000
_WIDEST_AT_ANY_RATE = 256


def batch_size(problem: Problem) -> int:
    """About 200 steps an epoch: small tables get enough steps, and large ones keep Python's cost per step small.

    Wide rows make a large model, whose updates cost much, and so get half as many.
    """
    model = problem.model
    if isinstance(model, MatrixFactorization):  # Its rows hardly share weights, so large minibatches lose little.
        return _clamp(_power_of_two(problem.rows / problem.workers / 50), 32, 1024 if model.implicit else 4096)
    steps = 100 if model.is_tabular or _dense_width(problem) >= 512 else 200
    least = _clamp(_power_of_two(problem.rows / 16), 8, 64) if model.is_tabular else 8
    return _clamp(_power_of_two(problem.rows / problem.workers / steps), least, 1024 if model.is_linear else 256)


def epochs(problem: Problem, steps_per_epoch: int, batch_size: int) -> int:
    """Enough for some thousand steps. Large minibatches of wide rows cost the most and teach the most, so fewer do.

    A network memorizes an id or a word once its rows come again. So the fewer rows a flag has, the fewer passes.
    """
    rows, flags = problem.rows, problem.flags
    if isinstance(problem.model, MatrixFactorization):
        return _clamp((225 if problem.model.implicit else 150) / rows**0.25, 3, 20)
    if problem.model.is_tabular:  # It has its own guards against memorizing.
        return _clamp(max(800_000 / rows, 700 / steps_per_epoch), 4, 30)
    if problem.model.is_linear:
        is_one_enough = steps_per_epoch >= 400 and not problem.signature.is_sparse
        return 1 if is_one_enough else _clamp(math.ceil(1000 / steps_per_epoch), 2, 30)
    steps = _clamp(1.4e8 / max(_dense_width(problem) * batch_size, 1), 700, 3000)
    usual = _clamp(math.ceil(steps / steps_per_epoch), 2, 30)
    return usual if flags < 256 else _clamp(rows / flags / 10, 2 if rows < 50_000 else 1, usual)


def workers_for_rounds(problem: Problem) -> int:
    """Networks for tables and implicit pairs gain from short rounds even on two workers, and take those of six.

    Changes to row tables are not averaged away, so ratings need no more rounds than three workers take.
    """
    model, workers = problem.model, problem.workers
    if isinstance(model, MatrixFactorization) and not model.implicit:
        return min(workers, 3)
    return max(workers, 6) if workers > 1 and (model.is_tabular or isinstance(model, MatrixFactorization)) else workers


def averaging_frequency(workers: int, steps_per_epoch: int, epochs: int) -> int:
    """A round costs a Spark job, so take few: more with more workers, since their models drift apart sooner."""
    rounds = _clamp(round(10 * math.log2(workers) ** 1.4), 1, 100)
    return math.ceil(steps_per_epoch / math.ceil(rounds / epochs))


def cheap_averaging_frequency(workers: int, steps_per_epoch: int, epochs: int, batch_size: int) -> int:
    """Among the workers, a round costs about as much as training on 300 dense rows, whatever the model's size.

    Muon's step adds up to 900.
    """
    rows = 12_800 if workers >= _FEWEST_WORKERS_FOR_MUON else 3200
    cheap = math.ceil(steps_per_epoch / math.ceil(steps_per_epoch * batch_size / rows))
    return min(averaging_frequency(workers, steps_per_epoch, epochs), cheap if workers > 1 else steps_per_epoch)


def outer_optimizer(problem: Problem, schedule: Schedule) -> Optimizer:
    """Averaging shortens the step, the more so with more workers. Momentum makes that up, given rounds to build on.

    It shortens the directions that the workers disagree on the most, and Muon restores those. A round that is much of
    the whole fit has gone as far as it should in each direction, and is left as it is.
    """
    if isinstance(problem.model, MatrixFactorization):
        return SGD(learning_rate=1.0)
    momentum = round(max(min(1 - problem.workers ** (-1 / 3), 1 - 8 / schedule.total_rounds, 0.8), 0), 2)
    is_dense_network = not (problem.model.is_linear or problem.signature.is_sparse)
    are_many = problem.workers >= _FEWEST_WORKERS_FOR_MUON and schedule.total_rounds >= _FEWEST_ROUNDS_FOR_MUON
    if problem.model.is_tabular and schedule.total_rounds >= _FEWEST_ROUNDS_FOR_MUON:
        return Muon(momentum=min(max(momentum, 0.4), 0.65))
    if are_many and is_dense_network and problem.hidden_matrices:
        return Muon(momentum=min(momentum, 0.65))
    return SGD(learning_rate=1.0, momentum=momentum, nesterov=momentum > 0)


def optimizer(problem: Problem, schedule: Schedule, outer: Optimizer) -> Optimizer:
    """Adam, warmed up and then decayed to zero. A shorter fit has as far to go, and so takes larger steps.

    Momentum on top of momentum overshoots, so under an outer one, Adam's own must fade within a round. Muon damps the
    directions that overshoot, which leaves room for a higher rate, after a longer warm-up.

    A network that sees few rows many times would memorize them, so its weights decay, by at most ``exp(-4)`` over the
    whole fit. Sparse rows go without, because decay would make each step visit every weight. So does the
    user's own module, which may be pretrained, and whose rate is capped because it may be deep. A warm start has no
    decay either, and its rate shrinks to its share of all the steps.
    """
    model, earlier, steps = problem.model, problem.earlier, schedule.total_steps
    muon = outer if isinstance(outer, Muon) and problem.hidden_matrices else None
    earlier_steps = max(earlier.state.updater_steps, sum(each["steps"] for each in earlier.rounds)) if earlier else 0
    if model.is_tabular:  # Its layers are scaled so that one rate suits every table.
        peak = 0.015 * _clamp(problem.workers // 2, 1, 16) ** 0.25 * steps / (steps + earlier_steps)
        # The total of predicted counts must be right. A cosine ends gently, so that the last rows do not sway it.
        fall = CosineDecay if problem.signature.objective.variance_power else LinearDecay
        rate = WarmUp(fall(_two_digits(peak)), fraction=0.1)
        return AdamW(learning_rate=rate, beta1=0.8, beta2=0.95, epsilon=3e-6, weight_decay=0.01)
    fresh = min(0.3 / math.sqrt(steps), 0.025) if muon else (1.0 if model.is_linear else 0.2) / math.sqrt(steps)
    if not (model.is_linear or model.is_users_code) and (width := _widest_layer(problem)) > _WIDEST_AT_ANY_RATE:
        fresh = min(fresh, (6.4 if muon else 4) / width)  # Each weight takes a full step, and a unit adds them all up.
    peak = _two_digits(fresh * steps / (steps + earlier_steps))
    if model.is_users_code:
        peak = min(peak, _two_digits(0.003 * math.sqrt(max(problem.workers / 8, 1) if muon else 1)))
    settings: dict[str, Any] = {"learning_rate": WarmUp(LinearDecay(peak), fraction=0.3 if muon else 0.1)}
    if outer.slots or muon:
        round_steps = min(schedule.steps_per_round, schedule.steps_per_epoch)
        settings["beta1"] = min(max(_two_digits(round_steps / (round_steps + 3)), 0.6 if muon else 0), 0.9)
        settings["beta2"] = 1 - _two_digits(min(max(10 / steps, 0.001), 0.1))
    if model.is_linear or problem.signature.is_sparse or model.is_users_code:
        return Adam(**settings)
    # A short fit has no time to memorize.
    decay = 0 if earlier_steps else min(schedule.epochs * 600 / schedule.rows, steps / 250, 4)
    if muon:  # It lengthens the workers' decay with the rest of their change.
        decay *= (1 - muon.momentum) / muon.gain
    return AdamW(**settings, weight_decay=_two_digits(decay / (peak * steps / 2)))


def compresses(problem: Problem) -> bool:
    """A large network's rounds are mostly transfer. Weights of sparse features differ too much to share a scale."""
    model, signature = problem.model, problem.signature
    is_sparse = model.is_linear or (signature.is_sparse and not model.is_users_code)
    return not is_sparse and problem.parameters >= _FEWEST_PARAMETERS_TO_COMPRESS


def row_optimizer(problem: Problem) -> RowAdaGrad | None:
    """Merging divides a row's change by the root of its workers, and a factorization's rate makes up some of that."""
    own = problem.model.row_optimizer
    if own is None or not isinstance(problem.model, MatrixFactorization) or problem.model.implicit:
        return own
    return replace(own, learning_rate=_two_digits(own.learning_rate * _clamp(problem.workers // 2, 1, 16) ** 0.1))


def _widest_layer(problem: Problem) -> int:
    return max(getattr(problem.model, "hidden_layer_sizes", None) or [0])


def _dense_width(problem: Problem) -> int:
    """How many numbers a row gives a built-in network, or 0 for another model. A flag tells little, and is left out."""
    model, signature = problem.model, problem.signature
    is_other = model.is_linear or model.is_users_code or signature.is_sparse
    return 0 if is_other else max(signature.inputs - problem.flags, 0)


def _power_of_two(value: float) -> float:
    return 2 ** round(math.log2(value))


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _clamp(value: float, least: int, most: int) -> int:
    return int(max(least, min(value, most)))
