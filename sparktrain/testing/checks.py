"""One minibatch through the real worker code, with no Spark."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.algorithms.averaging.options import AveragingOptions
from sparktrain.algorithms.base import Problem
from sparktrain.data.dataset import DataSet, Matrix, MultiDataSet, Position, Rows, from_arrays, to_arrays
from sparktrain.data.heads.classes import ClassLabels
from sparktrain.data.heads.targets import Targets
from sparktrain.data.heads.tensors import UNKNOWN_HEAD
from sparktrain.data.shards.survey import Survey
from sparktrain.models.base import Model, Network, named_views
from sparktrain.models.linear import LinearRegression, LogisticRegression
from sparktrain.models.signature import Signature
from sparktrain.optim.base import Optimizer, SparseGradient
from sparktrain.optim.sgd import SGD
from sparktrain.randomness import generator
from sparktrain.training.observers.hooks import TrainingHook
from sparktrain.training.state import State
from sparktrain.training.worker import Replica


@dataclass(frozen=True)
class HookRun:
    """The hook's copy, the minibatch and the live model as the step left them."""

    hook: TrainingHook
    minibatch: Any
    model: Network
    parameters_before: np.ndarray
    loss: float


def run_hook(
    hook: TrainingHook,
    minibatch: Rows,
    model: Model | None = None,
    *,
    optimizer: Optimizer | None = None,
    seed: int = 0,
) -> HookRun:
    """Run ``pre_update``, one step and ``post_update`` as a worker does, on copies of the hook and the minibatch.

    Args:
        minibatch: Encoded rows. Whole-number labels are class indices, and others are targets.
        model: By default a linear one.
        optimizer: By default ``SGD(learning_rate=0.1)``.
    """
    replica, rows = _replica(
        model, minibatch, AveragingOptions(hooks=[hook], optimizer=optimizer or SGD(learning_rate=0.1), seed=seed)
    )
    before = replica.network.export().parameters.copy()
    replica.step(rows)
    return HookRun(replica.hooks[0], rows, replica.network, before, replica.finish().score)


def check_gradient(model: Model, minibatch: Rows, *, tolerance: float = 0.02, seed: int = 0) -> float:
    """Compare the model's gradient with finite differences of its loss, for each named parameter.

    Returns:
        The largest error, relative to the gradient's size.

    Raises:
        AssertionError: When that is above ``tolerance``. It names the parameter.
    """
    replica, rows = _replica(model, minibatch, AveragingOptions(seed=seed))
    network, random = replica.network, np.random.default_rng(seed)
    start = network.flat_parameters + random.normal(0, 0.02, len(network.flat_parameters)).astype(np.float32)
    buffers = network.export().buffers.copy()

    def at(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        network.load(network.export()._replace(parameters=parameters, buffers=buffers))
        network.start_round(generator(seed, "worker"))  # The same dropout each time.
        loss, gradient = network.loss_and_gradient(rows)
        return float(loss) + network.penalty(), _dense(gradient, network)

    (loss, gradient), errors, first = at(start), {}, 0
    for name, view in [(name, view) for name, view in network.named_parameters.items() if view.size]:
        own, first = slice(first, first + view.size), first + view.size
        size, direction = np.linalg.norm(gradient[own]), np.zeros(len(start))
        direction[own] = random.normal(size=view.size) / np.sqrt(view.size) + gradient[own] / (size or 1)
        # A long step may cross a kink, and a short one drowns in rounding. A right gradient agrees at one of them.
        slopes = [(at(start + h * direction)[0] - at(start - h * direction)[0]) / (2 * h) for h in (3e-2, 3e-3, 3e-4)]
        errors[name] = np.abs(np.subtract(slopes, gradient @ direction)).min() / max(size, 1e-3 * abs(loss), 1e-12)
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    if not errors[worst] <= tolerance:
        raise AssertionError(
            f"The gradient of {worst} differs from finite differences by {errors[worst]:.1%}, above {tolerance:.1%}. "
            "Look for a custom backward, or a detach, between it and the loss."
        )
    return float(errors[worst])


def _dense(gradient: Any, network: Network) -> np.ndarray:
    whole = np.zeros(len(network.flat_parameters))
    if isinstance(gradient, SparseGradient):
        whole[gradient.indices] = gradient.values
    elif isinstance(gradient, dict):
        views = named_views(whole, {name: (own.size,) for name, own in network.named_parameters.items()})
        for name, values in gradient.items():
            views[name][:] = np.asarray(values)
    else:
        whole[:] = gradient
    return whole


def _replica(model: Model | None, minibatch: Rows, options: AveragingOptions) -> tuple[Replica, Rows]:
    if not isinstance(minibatch, DataSet | MultiDataSet):
        raise TypeError(f"minibatch must be st.DataSet(features, labels), but it is {type(minibatch).__name__}.")
    arrays = {
        key: _as_served(key[0], each, isinstance(minibatch, DataSet)) for key, each in to_arrays(minibatch).items()
    }
    rows = from_arrays(arrays)
    if isinstance(rows, DataSet):
        model = model or (LogisticRegression() if rows.labels.dtype.kind == "i" else LinearRegression())
        is_classes = checks.instance("model", model, Model, "a model").task == "classification"
        rows.labels = rows.labels.astype(np.int64) if is_classes else rows.labels.reshape(len(rows), -1).astype("f4")
        classes, objective = max(int(rows.labels.max()) + 1, 2), model.needs.objective
        head = ClassLabels.numbered(classes) if is_classes else Targets.unscaled(rows.labels.shape[1], objective)
        signature = Signature.of_numbers(rows.features.shape[1], head)
    else:
        signature = Signature([], UNKNOWN_HEAD, {name: Signature([], UNKNOWN_HEAD) for name in rows.labels})
    model = checks.instance("model", model, Model, "a TorchModel for a MultiDataSet").on_cpu().with_dense_embeddings()
    rows.position, model = Position(0, "train", 0), model.bind(signature, copy.deepcopy(rows), options.seed)
    if isinstance(rows, DataSet) and (chosen := model.numbers_to_sample(signature)) is not None:
        model = model.surveyed(signature, Survey.of(rows, signature.layout, chosen))
    options.batch_size = len(rows)
    problem = Problem(model=model, signature=signature, rows=len(rows), epochs=1)
    replica = Replica(options.plan(problem).job(problem, run_id="test", labels={}, hooks=model.adopt(options.hooks)), 0)
    (round,) = replica.job.schedule.rounds(1)
    replica.load(State.initial(replica.network, options.seed), round)
    replica.begin(round)
    return replica, rows


def _as_served(attribute: str, values: Matrix, is_matrix: bool) -> Matrix:
    """A copy, with the type that a loader gives."""
    array = values.tocsr(copy=True) if hasattr(values, "tocsr") else np.array(values)
    is_float = array.dtype.kind == "f" or attribute == "weights" or (is_matrix and attribute == "features")
    return array.astype(np.float32) if is_float else array.astype(np.int64) if attribute == "labels" else array
