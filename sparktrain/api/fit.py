"""The phases of a fit, whatever holds the rows and whichever algorithm trains. Each returns what the next one takes."""

from __future__ import annotations

import logging
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic

import numpy as np
from scipy import sparse

from sparktrain.algorithms.base import A, Algorithm, Problem
from sparktrain.api.backend import Backend
from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.request import Checked, Request, check
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding import diagnostics
from sparktrain.data.encoding.encoder import Encoder, Summary
from sparktrain.data.heads.balance import class_balance
from sparktrain.data.heads.base import Scored
from sparktrain.data.heads.targets import Targets
from sparktrain.data.loader import rows_in_a_pass
from sparktrain.data.shards import choosing, survey
from sparktrain.data.shards.chunks import SPLITS, Chunker, Contents
from sparktrain.data.shards.hold_out import ByTime, HoldOut
from sparktrain.errors import DataError, DivergenceError, TrainingError
from sparktrain.inference import shapley
from sparktrain.inference.drift import Profile
from sparktrain.inference.predictor import Predictor
from sparktrain.models.base import Model
from sparktrain.models.change import Change
from sparktrain.models.signature import Signature
from sparktrain.serialization import serialize
from sparktrain.training import own_metrics
from sparktrain.training.loop import Exchange, Loop
from sparktrain.training.observers.callbacks import (
    Callback,
    Callbacks,
    EarlyStopping,
    KeepBest,
    require_validation_if_monitored,
)
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.own_metrics import OwnMetrics
from sparktrain.training.state import State
from sparktrain.training.worker import Job

logger = logging.getLogger("sparktrain")
_USERS_LINE = 4  # The stack level of a phase's warning.


@dataclass(frozen=True, kw_only=True)
class _Prepared:
    slots: int
    kernels: dict[str, str]  # What the config says of them.


@dataclass(frozen=True, kw_only=True)
class _Ingested:
    encoder: Encoder  # Fitted.
    model: Model  # Bound to the encoder's signature.
    stored_model: object  # As checkpoints hold it, if there are any.
    class_shares: np.ndarray | None
    hold_out: HoldOut | None
    split: str | None  # Which rows validate, in words.
    workers: int
    shards: int


@dataclass(frozen=True, kw_only=True)
class _Planned(Generic[A]):
    problem: Problem
    algorithm: A
    job: Job
    untrained: FittedModel  # All but its state and its records.
    stored_model: object
    validates: bool
    validates_by_time: bool


def fit(request: Request[A], backend: Backend, make_exchange: Callable[[Job, A], Exchange]) -> FittedModel:
    checked = check(request, backend)
    stats = checked.journal.stats
    with stats.timed("fit"), backend.running(checked.run_id, stats):
        prepared = _prepare(checked, backend)
        ingested = _ingest(checked, prepared, backend)
        with stats.timed("fill_shards"):
            contents = backend.fill(ingested.encoder, ingested.hold_out, ingested.workers)
        planned = _plan(checked, prepared, _survey(checked, ingested, contents, backend), contents)
        has_warned = _warn_of_shards(checked, planned, contents)
        sample = _sample(planned, contents, backend)
        state = _run_rounds(checked, planned, make_exchange(planned.job, planned.algorithm))
    if not has_warned:
        _warn_of_shards(checked, planned, contents)
    return _finish(checked, _with_summaries(planned, state, sample), state)


def _prepare(checked: Checked[A], backend: Backend) -> _Prepared:
    """Prove that the workers can run the fit, and settle whether they compile its loops."""
    options = checked.options
    objects = options.users_objects() | own_metrics.users_objects(checked.metrics)
    slots, obstacle = backend.prepare_workers(checked.model, objects, options.kernels)
    if obstacle is None:
        return _Prepared(slots=slots, kernels={"kernels": "numpy" if options.kernels == "numpy" else "numba"})
    if options.kernels == "numba":
        raise TrainingError(f'kernels="numba" cannot be had, because {obstacle}. Mend that, or leave kernels out.')
    logger.warning("The fit runs in NumPy, which is slower than its compiled kernels, because %s.", obstacle)
    return _Prepared(slots=slots, kernels={"kernels": "numpy", "kernels_obstacle": obstacle})


def _ingest(checked: Checked[A], prepared: _Prepared, backend: Backend) -> _Ingested:
    """Read the rows once, deal them to the shards, and fit the encoder to what they showed."""
    options, resumption, encoder, stored = checked.options, checked.resumption, checked.encoder, None
    model = checked.model
    wanted = prepared.slots if options.num_workers == "auto" else options.num_workers
    wanted = wanted if options.num_shards == "auto" else options.num_shards
    chunker = Chunker(
        encoder=encoder,
        workers=resumption.shards(wanted) if options.repartition else None,
        seed=options.seed,
        hold_out=checked.hold_out,
    )
    with checked.journal.stats.timed("ingest"):
        found, shards = backend.ingest(chunker)
        hold_out, summary = choosing.settle(checked.hold_out, found, backend.scan)
        split = _announce_split(checked, hold_out)
        resumption.check_summary(encoder, summary)
        if checked.checkpoints.latest is None and checked.earlier:
            growing = () if checked.needs.is_keyed else checked.model.growing_inputs
            encoder = encoder.refit(summary, checked.columns.class_weight, growing)
        elif checked.checkpoints.latest is None:
            model, encoder = model.with_classes(encoder.fit(summary), options.seed)
            encoder = encoder.reweighted(summary, checked.columns.class_weight)
        model = model.bind(Signature.of(encoder), encoder.encode(summary.sample, for_training=True), options.seed)
        encoder = model.with_outputs(encoder)
        if checked.checkpoints.path is not None:
            resumption.check_model(stored := model.stored(), encoder)
    for doubt in () if checked.earlier else diagnostics.of_fit(encoder, summary, checked.columns, checked.model.needs):
        warnings.warn(doubt, stacklevel=_USERS_LINE)
    if checked.metrics:
        _try_metrics(checked.metrics, encoder, summary)
    backend.check_model(model)
    workers = shards
    if options.repartition:
        useful = min(
            shards, backend.workers_for(summary.rows), math.ceil(summary.rows / model.recipe.rows_for_a_worker)
        )
        workers = resumption.workers(useful if options.num_workers == "auto" else options.num_workers)
    elif options.num_workers not in ("auto", workers):
        logger.warning(
            "With repartition=False, the %d partitions replace num_workers=%s.", workers, options.num_workers
        )
    shares = encoder.class_shares(summary)
    return _Ingested(
        encoder=replace(encoder, row_names=None, row_ids=()),
        model=model,
        stored_model=stored,
        class_shares=shares,
        hold_out=hold_out,
        split=split,
        workers=workers,
        shards=shards,
    )


def _announce_split(checked: Checked[A], hold_out: HoldOut | None) -> str | None:
    """Log which rows validate the fit, and return those words."""
    if checked.hold_out is None:
        return "the given table" if checked.has_validation_table else None
    if (by := checked.hold_out.by) and checked.hold_out.is_asked_for and not hold_out:
        raise DataError(
            f"Column {by.column!r} has too few different values for {type(by).__name__} to hold out some and leave "
            "every class for training. Name another column, or pass a table as validation."
        )
    split = choosing.in_words(hold_out) if hold_out else "none, as too few rows differ to hold any out"
    logger.info("Validation rows: %s.", split)
    if hold_out and hold_out.scores_training_rows:
        remedy = "To score other rows, pass them as validation."
        warnings.warn(f"The validation rows are {split}. {remedy}", stacklevel=_USERS_LINE + 1)
    return split


def _try_metrics(metrics: OwnMetrics, encoder: Encoder, summary: Summary) -> None:
    """Try the user's metrics on two rows, so that a faulty one fails now and not after an epoch."""
    part, rows = encoder.labels[0], len(summary.sample)
    outputs, labels = np.zeros((rows, Signature.of(encoder).outputs)), part.encode(summary.sample.labels[0])
    with np.errstate(all="ignore"):
        own_metrics.sums(metrics, part, Scored(outputs, labels, np.ones(rows)))


def _change(checked: Checked[A], ingested: _Ingested) -> Change | None:
    return Change.between(checked.earlier.encoder.inputs[0], ingested.encoder.inputs[0]) if checked.earlier else None


def _survey(checked: Checked[A], ingested: _Ingested, contents: Sequence[Contents], backend: Backend) -> _Ingested:
    """Shape the model to the rows, if it asks for that. A checkpoint keeps its shape, and a warm start adds to it."""
    signature, change = Signature.of(ingested.encoder), _change(checked, ingested)
    rows = int(sum(shard.rows["train"].sum() for shard in contents))
    if (task := ingested.model.surveyor(signature, rows)) is None:
        return ingested
    if latest := checked.checkpoints.latest:
        model = latest.parts["model"]
        model = replace(model, loss=ingested.model.own_loss) if ingested.model.own_loss else model
    else:
        with checked.journal.stats.timed("survey"):
            found = backend.aggregate(task, survey.merged, None)
        assert found
        model = ingested.model.grown(signature, change, found) if change else ingested.model.surveyed(signature, found)
    return replace(ingested, model=model, stored_model=model.stored())


def _plan(checked: Checked[A], prepared: _Prepared, ingested: _Ingested, contents: Sequence[Contents]) -> _Planned[A]:
    """Settle each ``"auto"`` from the sizes of the shards."""
    encoder, model = ingested.encoder, ingested.model
    rows = {split: np.stack([each.rows[split] for each in contents]) for split in SPLITS}
    if checked.has_validation_table and not rows["validation"].any():
        raise DataError("The validation data is empty. Give it rows, or leave validation out.")
    counts = {split: each.sum(axis=0) for split, each in rows.items() if each.any()}
    require_validation_if_monitored(checked.options.callbacks, validates="validation" in counts)
    balance = {}
    if encoder.class_labels:
        are_alike = ingested.hold_out is not None and not isinstance(ingested.hold_out.by, ByTime)
        balance = class_balance(encoder.class_labels.values, counts, are_alike=are_alike)
    options, epochs = checked.resumption.settled(checked.options, checked.epochs)
    shard_rows = [each for each in rows["train"].sum(axis=1).tolist() if each]
    problem = Problem(
        model=model,
        signature=Signature.of(encoder),
        rows=checked.resumption.rows(sum(rows_in_a_pass(count, options.train_ratio) for count in shard_rows)),
        workers=len(shard_rows),
        epochs=epochs,
        flags=sum(feature.flags_seen for feature in encoder.features),
        places=max(sum(each.places for each in contents) / sum(shard_rows), 1.0),
        class_shares=ingested.class_shares,
        earlier=checked.earlier,
        change=_change(checked, ingested),
    )
    algorithm = options.plan(problem)
    checked.resumption.check_optimizer(algorithm.optimizer)
    checked.resumption.check_rows(contents)
    hooks, listeners = model.adopt((options.hooks, options.workers_listeners))  # They may refer to the model.
    job = algorithm.job(problem, run_id=checked.run_id, labels=encoder.heads, hooks=hooks, listeners=listeners)
    augmenter = encoder.preprocessed if encoder.preprocessed and encoder.preprocessed.augments else None
    job = replace(job, metrics=checked.metrics, augmenter=augmenter)
    untrained = FittedModel(
        model=model,
        encoder=encoder.centred(sum(each.sums for each in contents), sum(shard_rows)),
        state=State.of_tables(),
        config=_config(checked, ingested, algorithm) | serialize(model.settings(), {}) | prepared.kernels,
        class_balance=balance,
        thresholds=checked.earlier.thresholds if checked.earlier else None,
        calibration=checked.earlier.calibration if checked.earlier else None,
        history=[],
        rounds=[],
        stats=SparkTrainingStats(),
    )
    return _Planned(
        problem=problem,
        algorithm=algorithm,
        job=job,
        untrained=untrained,
        stored_model=ingested.stored_model,
        validates_by_time=ingested.hold_out is not None and ingested.hold_out.key.kind == "time",
        validates="validation" in counts,
    )


def _warn_of_shards(checked: Checked[A], planned: _Planned[A], contents: Sequence[Contents]) -> bool:
    if checked.options.repartition:
        return False
    counts = np.stack([each.rows["train"] for each in contents])
    if doubt := planned.algorithm.doubt_of_shards(counts, checked.journal.rounds):
        warnings.warn(doubt, stacklevel=_USERS_LINE)
    return bool(doubt)


def _sample(planned: _Planned[A], contents: Sequence[Contents], backend: Backend) -> Matrix | None:
    """Draw the training rows from which ``explain`` gets its base value, and ``drift`` its reference."""
    encoder, signature = planned.untrained.encoder, planned.problem.signature
    if not shapley.is_possible(encoder):
        return None
    rows = int(sum(shard.rows["train"].sum() for shard in contents))
    task = partial(shapley.sample_of_shard, rows, len(encoder.features) if signature.is_sparse else signature.inputs)
    found: dict[int, Matrix] = backend.aggregate(task, operator.or_, {})
    parts = [found[worker] for worker in sorted(found)]
    return sparse.csr_array(sparse.vstack(parts)) if sparse.issparse(parts[0]) else np.vstack(parts)


def _with_summaries(planned: _Planned[A], state: State, sample: Matrix | None) -> _Planned[A]:
    """A linear model's central row gives the base value already."""
    if sample is None:
        return planned
    model, encoder = planned.untrained.model.on_cpu(), planned.untrained.encoder
    predictor = Predictor(model, encoder, state.for_scoring())
    if not (model.is_linear and encoder.centre is not None):
        encoder = replace(encoder, mean_shares=predictor.mean_shares(sample))
    profile = Profile.of(predictor, sample)
    return replace(planned, untrained=replace(planned.untrained, encoder=encoder, profile=profile))


def _callbacks(checked: Checked[A], planned: _Planned[A]) -> Sequence[Callback]:
    given, recipe = checked.options.callbacks, planned.problem.recipe
    if planned.validates and recipe.keeps_best_epoch and not any(isinstance(own, EarlyStopping) for own in given):
        patience = max(planned.algorithm.schedule.epochs // 5, 4) if checked.epochs == "auto" else 0
        return [KeepBest(recipe.best_epoch_slack, planned.validates_by_time, patience), *given]
    return given


def _run_rounds(checked: Checked[A], planned: _Planned[A], exchange: Exchange) -> State:
    def checkpoint() -> tuple[dict[str, object], dict[str, object]]:
        so_far = replace(_finish(checked, planned, exchange.state), state=exchange.state)
        parts, notes = so_far.stored_contents(planned.stored_model)
        return checked.resumption.with_own(parts, notes, checked.journal)

    exchange.start(checked.resumption.restore(checked.journal) or planned.algorithm.first_state(planned.problem))
    if planned.untrained.config.get("exchange") == "auto":
        planned.untrained.config["exchange"] = exchange.name
    callbacks = Callbacks(
        _callbacks(checked, planned), checked.journal, lambda best: _finish(checked, planned, best or exchange.state)
    )
    try:
        with checked.checkpoints.writing(checkpoint):
            Loop(
                exchange=exchange,
                schedule=planned.algorithm.schedule,
                round_settings=planned.algorithm.round_settings,
                options=checked.options,
                journal=checked.journal,
                callbacks=callbacks,
                checkpoints=checked.checkpoints,
                validates=planned.validates,
            ).run()
    except DivergenceError as error:
        error.last_good = _finish(checked, planned, exchange.state)
        raise
    return checked.journal.best_state or exchange.state


def _finish(checked: Checked[A], planned: _Planned[A], state: State) -> FittedModel:
    journal = checked.journal
    epoch = journal.best_epoch if state is journal.best_state else len(journal.history)
    is_as_validated = planned.untrained.thresholds is None and planned.untrained.calibration is None
    return replace(
        planned.untrained,
        state=replace(state, fallback=None),  # Only a checkpoint needs that.
        history=journal.history,
        rounds=journal.rounds,
        stats=SparkTrainingStats(journal.stats.events if checked.options.collect_training_stats else ()),
        best_epoch=journal.best_epoch,
        evaluation=journal.evaluations.get(str(epoch)) if is_as_validated else None,
        records=journal.routing.router,
    )


def _config(checked: Checked[A], ingested: _Ingested, algorithm: Algorithm) -> dict[str, Any]:
    encoder = ingested.encoder
    columns, targets = checked.columns, [each for each in encoder.labels if isinstance(each, Targets)]
    choices = {name: getattr(columns, name) for name in ("categorical", "hash_features")}
    config = {
        **checked.options.settings(),
        **algorithm.settings(),
        "num_workers": ingested.workers,
        "num_shards": ingested.shards,
        "features": encoder.feature_columns,
        "label": columns.label if isinstance(columns.label, str) else encoder.label_columns,
        "sample_weight": columns.sample_weight,
        "validation": ingested.split,
        **{name: column for name in ("exposure", "query", "order") if (column := getattr(encoder, name)) is not None},
        "normalize": encoder.inputs[0].normalizer.name,
        "normalize_target": targets[0].normalizer.name if targets else None,
        **{name: getattr(checked.options, name) for name in ("hooks", "listeners", "callbacks")},
        **{name: each.tolist() if hasattr(each, "tolist") else each for name, each in choices.items()},
    }
    if config.get("transfer_dtype") == "auto":  # The algorithm names any other choice.
        config["transfer_dtype"] = "float32"
    kept = {name: checked.earlier.config.get(name) for name in ("label", *choices)} if checked.earlier else {}
    return {**serialize(config, {}, strict=False), **kept}
