"""``sparktrain train``."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession

from sparktrain import checks
from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.folders import open_folder
from sparktrain.api.loading import load
from sparktrain.api.masters import SparkMaster
from sparktrain.api.named_options import make_master
from sparktrain.cli import recommending, results
from sparktrain.cli.arguments import names_in
from sparktrain.cli.messages import say
from sparktrain.cli.readers.column_types import Wanted
from sparktrain.cli.readers.layout import name_key
from sparktrain.cli.readers.tables import Table
from sparktrain.cli.session import spark_session
from sparktrain.data.encoding.schema import ColumnOptions
from sparktrain.data.shards.hold_out import ByColumn, ByGroup, ByTime
from sparktrain.errors import option
from sparktrain.models.base import Model
from sparktrain.models.history.model import HistoryRecommender
from sparktrain.models.linear import LinearRegression, LinearSVC, LogisticRegression
from sparktrain.models.mlp import MLPClassifier, MLPRegressor
from sparktrain.models.tabular.model import TabularClassifier, TabularRanker, TabularRegressor
from sparktrain.serialization import deserialize
from sparktrain.spark.frames import column
from sparktrain.storage.folders import is_uri
from sparktrain.storage.model_format import holds_model, is_leftover
from sparktrain.training.observers.callbacks import EarlyStopping

_MOST_CLASSES_UNASKED = 20
_MODELS: dict[str, dict[str, Callable[..., Model]]] = {
    "tabular": {"classification": TabularClassifier, "regression": TabularRegressor, "ranking": TabularRanker},
    "mlp": {"classification": MLPClassifier, "regression": MLPRegressor},
    "linear": {"classification": LogisticRegression, "regression": LinearRegression},
    "logistic": {"classification": LogisticRegression},
    "svm": {"classification": LinearSVC},
}
_MODELS_BY_FLAG = {
    "hidden_layers": ("tabular", "mlp"),
    **dict.fromkeys(["query", "increasing", "decreasing"], ("tabular",)),
    "l1": ("linear", "logistic", "svm"),
    "l2": ("mlp", "linear", "logistic", "svm"),
}
_OF_LOSSES = ("loss", "quantiles", "power", "delta", "exposure")
_OF_EVENTS = ("user", "item", "order", "describe")
_NOT_FOR_EVENTS = (*_MODELS_BY_FLAG, *_OF_LOSSES, "model", "label", "task", "drop", "hash_features")
_KEPT_BY_INIT_FROM = (*_MODELS_BY_FLAG, *_OF_LOSSES, "model", "drop", "categorical", "hash_features", *_OF_EVENTS)


def train(args: Namespace) -> None:
    master, models = _master(args), _models(args)
    results.check_report(args)
    by = _split_by(args)
    if args.resume and not args.checkpoint_dir:
        raise ValueError("--resume needs --checkpoint-dir, the folder of the earlier run's checkpoints.")
    if not args.init_from:
        _require_validation(args, *models.values())
    if not is_uri(args.out):
        results.require_writable("--out", args.out)
        _require_free(args)
    with spark_session(args) as spark:
        if is_uri(args.out):
            _require_free(args)
        model, table, frame, columns = (
            _for_warm_start(spark, args, by) if args.init_from else _for_new_model(spark, args, models, by)
        )
        _require_validation(args, model.model if isinstance(model, FittedModel) else model)
        fitted = master.fit(
            model,
            frame,
            **vars(replace(columns, class_weight=args.class_weight, **args.fit_options)),
            validation=replace(by, column=_key(table, by))
            if by
            else _validation(spark, args, frame, columns.sample_weight),
            epochs=args.epochs or "auto",
            checkpoint_dir=args.checkpoint_dir,
            resume=args.resume,
        )
        fitted.save(args.out, overwrite=args.overwrite)
    if args.report:
        fitted.report(args.report)
    results.show({"out": args.out, "model": repr(fitted.model), **fitted.kept_record}, as_json=args.json)


def _require_validation(args: Namespace, *models: Model) -> None:
    if (
        args.patience
        and not (args.validation or _split_by(args))
        and not any(model.recipe.held_out for model in models)
    ):
        raise ValueError("--patience watches the validation loss. Pass --validation, such as --validation 0.1.")


def _split_by(args: Namespace) -> ByGroup | ByTime | None:
    if not (column := args.validation_group or args.validation_time):
        return None
    if args.validation_group and args.validation_time:
        raise ValueError("--validation-group and --validation-time are two ways to split. Leave one out.")
    try:
        fraction = float(args.validation or ByColumn.fraction)
        return ByGroup(column, fraction) if args.validation_group else ByTime(column, fraction)
    except ValueError:
        raise ValueError(
            f"To split by {column!r}, --validation must be a fraction between 0 and 1, but it is {args.validation}."
        ) from None


def _key(table: Table, by: ByColumn) -> str:
    return table.own_name(by.column, "The column to split by")


def _key_beside(columns: Collection[str], table: Table, by: ByColumn | None) -> list[Column]:
    """The column to split by, unless it is read anyway."""
    if by is None or (name := _key(table, by)) in columns:
        return []
    return [table.typed(name, "infer" if isinstance(by, ByTime) else "any").alias(name)]


def _require_free(args: Namespace) -> None:
    """Refuse an ``--out`` that holds anything but this job's own checkpoints, and what a killed save left."""
    own = os.path.relpath(args.checkpoint_dir, args.out).split(os.sep)[0] if args.checkpoint_dir else None
    folder = open_folder(args.out)
    others = [name for name in folder.names() if name != own and not is_leftover(name)]
    if not args.overwrite and (others or holds_model(folder)):
        raise FileExistsError(f"--out {args.out} already exists. Pass --overwrite, or choose another path.")


def _master(args: Namespace) -> SparkMaster:
    has_servers = args.exchange == "parameter-server"
    options = {
        "progress": not args.quiet,
        **{name: deserialize(setting, {}) for name, setting in args.master_options.items()},
    }
    options |= {name: setting for name, setting in vars(args).items() if setting is not None}
    if has_servers:
        del options["exchange"]
    if args.patience:
        options["callbacks"] = [*options.get("callbacks", []), EarlyStopping(patience=args.patience, restore_best=True)]

    def misplaced(name: str) -> str:
        given = f"{name!r} in --config {args.config}" if name in args.master_options else option(name).flags
        return f"{given} is not for --exchange {args.exchange or 'tree'}. Leave it out, or choose another exchange."

    return make_master(options, has_servers=has_servers, misplaced=misplaced)


def _models(args: Namespace) -> dict[str, Model]:
    """The model for each task that the flags leave open."""
    if args.init_from:
        if given := [name for name in _KEPT_BY_INIT_FROM if getattr(args, name) not in (None, [])]:
            raise ValueError(f"--init-from keeps the saved model's settings. Leave out {option(given[0]).flags}.")
        return {}
    if any(getattr(args, flag) for flag in _OF_EVENTS):
        if not (args.user and args.item):
            raise ValueError("A recommender needs both --user and --item. Name those columns.")
        if given := [flag for flag in _NOT_FOR_EVENTS if getattr(args, flag) not in (None, [])]:
            raise ValueError(f"--user and --item train a recommender. Leave out {option(given[0]).flags}.")
        return {HistoryRecommender.task: HistoryRecommender()}
    name = args.model or ("linear" if args.exchange == "parameter-server" else "tabular")
    options = {flag: getattr(args, flag) for flag in ("l1", "l2") if getattr(args, flag) is not None}
    if args.hidden_layers is not None:
        options["hidden_layer_sizes"] = [int(width) if width.isdecimal() else width for width in args.hidden_layers]
    for flag, takers in _MODELS_BY_FLAG.items():
        if getattr(args, flag) is not None and name not in takers:
            raise ValueError(
                f"{option(flag).flags} is not for --model {name}{'' if args.model else ', the default'}. "
                f"Leave it out, or pass --model {' or '.join(takers)}."
            )
    wanted = args.task
    if args.query:
        if wanted:
            raise ValueError("--query makes the task a ranking. Leave out --task.")
        wanted = "ranking"
    if given := [flag for flag in _OF_LOSSES if getattr(args, flag) is not None]:
        if wanted not in (None, "regression"):
            other = "--query" if args.query else "--task"
            raise ValueError(f"{option(given[0]).flags} is for a regression. Leave it out, or {other}.")
        levels = args.quantiles and [
            float(level) if re.fullmatch(r"\d*\.\d+", level) else level for level in args.quantiles
        ]
        options |= {"loss": args.loss or "squared", "quantiles": levels, "power": args.power, "delta": args.delta}
        wanted = "regression"
    if wanted not in (None, *_MODELS[name]):
        raise ValueError(
            f"--model {name} is for classification. For a regression, pass --model tabular, mlp or linear."
        )
    tasks = [wanted] if wanted else [task for task in _MODELS[name] if task != "ranking"]
    return {task: _MODELS[name][task](**options) for task in tasks}


def _for_new_model(
    spark: SparkSession, args: Namespace, models: dict[str, Model], by: ByColumn | None
) -> tuple[Model, Table, DataFrame, ColumnOptions]:
    if HistoryRecommender.task in models:
        return models[HistoryRecommender.task], *recommending.events(spark, args)
    given = args.label or "label"
    table = Table(spark, args.data, list(dict.fromkeys([given, *names_in(given)])), args)
    labels, query = _labels(table, given), args.query and table.own_name(args.query, "The --query column")
    weight = args.sample_weight and table.own_name(args.sample_weight, "The --sample-weight column")
    dropped, coded, hashed = (
        table.leaves([table.own_name(name, f"The --{flag} column") for name in getattr(args, flag.replace("-", "_"))])
        for flag in ("drop", "categorical", "hash-features")
    )
    for label in (label for label in labels if label in dropped):
        raise ValueError(f"Column {label!r} is the label, and is in --drop too. Leave it out of --drop.")
    wanted: dict[str, Wanted] = {name: "infer" for name in table.leaves(table.columns) if name not in dropped}
    wanted.update(dict.fromkeys(coded, "any"))
    wanted.update(dict.fromkeys(hashed, "text"))
    exposure = args.exposure and table.own_name(args.exposure, "The --exposure column")
    if "classification" not in models:
        wanted.update(dict.fromkeys(labels, "number"))
    columns = {name: (name, kind) for name, kind in wanted.items() if name not in dropped}
    columns |= {query: (query, "any")} if query else {}
    frame = table.select(
        columns, {name: None for name in columns if name not in hashed}, extra := _key_beside(columns, table, by)
    )
    tasks = (
        set(models)
        if len(models) == 1
        else {"classification" if name in coded else _task(frame, name) for name in labels}
    )
    if len(tasks) > 1:
        raise ValueError(f"Only some of the labels {checks.listing(labels)} look like classes. Pass --task.")
    codes = [name for name in coded if name not in (*labels, query)] or None
    options = ColumnOptions(
        label=labels if labels[1:] else labels[0],
        sample_weight=weight,
        categorical=codes,
        hash_features=hashed or None,
        exposure=exposure,
        query=query,
    )
    if extra:
        options = replace(
            options, features=[name for name in columns if name not in (*labels, weight, exposure, query)]
        )
    return _with_directions(models[tasks.pop()], table, args), table, frame, options


def _labels(table: Table, given: str) -> list[str]:
    """Split ``--label`` at its commas, unless the whole of it is a column's name."""
    is_one = name_key(given) in map(name_key, table.frame.columns)
    return [table.own_name(name, "The --label column") for name in ([given] if is_one else names_in(given))]


def _with_directions(model: Any, table: Table, args: Namespace) -> Model:
    rising, falling = (
        [table.own_name(name, f"The --{flag} column") for name in getattr(args, flag) or ()]
        for flag in ("increasing", "decreasing")
    )
    if both := [name for name in rising if name in falling]:
        raise ValueError(f"Column {both[0]!r} is in both --increasing and --decreasing. Keep it in one of them.")
    return (
        replace(model, monotone=dict.fromkeys(rising, 1) | dict.fromkeys(falling, -1)) if rising or falling else model
    )


def _task(frame: DataFrame, label: str) -> str:
    """Guess the task from the label's type and values, and say so where the numbers could mean either."""
    kind = dict(frame.dtypes)[label]
    if kind in ("string", "boolean", "date"):
        return "classification"
    values = [row[0] for row in frame.select(column(label)).distinct().dropna().take(_MOST_CLASSES_UNASKED + 1)]
    is_whole = all(hasattr(value, "__mod__") and value % 1 == 0 for value in values)
    if not is_whole or len(values) > _MOST_CLASSES_UNASKED:
        say(f"{label!r} holds amounts, so this is a regression (--task classification says otherwise)")
        return "regression"
    say(f"{label!r} holds {len(values)} whole numbers, taken as classes (--task regression says otherwise)")
    return "classification"


def _for_warm_start(
    spark: SparkSession, args: Namespace, by: ByColumn | None
) -> tuple[FittedModel, Table, DataFrame, ColumnOptions]:
    fitted = load(args.init_from, trust=args.trust)
    labels, task = fitted.encoder.label_columns, "regression" if fitted.classes is None else "classification"
    task = task if fitted.encoder.query is None else "ranking"
    table = Table(spark, args.data, fitted.encoder.columns, args)
    own = [table.own_name(name, "The model's column") for name in labels]
    if args.task not in (None, task) or (args.label and not set(_labels(table, args.label)) <= set(own)):
        raise ValueError(f"{args.init_from} is a {task} of {checks.listing(labels)}. Leave out --label and --task.")
    weight = args.sample_weight and table.own_name(args.sample_weight, "The --sample-weight column")
    extra = [table.typed(weight, "number").alias(weight)] if weight else []
    extra += _key_beside([*fitted.encoder.columns, weight], table, by)
    return (
        fitted,
        table,
        table.for_model(fitted.encoder, labelled=True, extra=extra),
        ColumnOptions(sample_weight=weight),
    )


def _validation(spark: SparkSession, args: Namespace, frame: DataFrame, weight: str | None) -> DataFrame | float | None:
    if args.validation is None:
        return None
    try:
        return float(args.validation)
    except ValueError:
        return Table(spark, args.validation, frame.columns, args).like(frame, optional=weight)
