"""Chooses each label's head from its type and the model's task, before any row is read."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from sparktrain import checks
from sparktrain.data import arrow
from sparktrain.data.arrow import is_word_list
from sparktrain.data.columns.clock import is_time
from sparktrain.data.columns.tensors import TensorColumn
from sparktrain.data.encoding.encoder import ClassWeight
from sparktrain.data.encoding.schema import (
    ColumnOptions,
    Names,
    Needs,
    by_name,
    column_names,
    require_columns,
)
from sparktrain.data.heads.base import Head
from sparktrain.data.heads.classes import ClassLabels
from sparktrain.data.heads.multi_label import MultiLabels
from sparktrain.data.heads.no_labels import NoLabels
from sparktrain.data.heads.relevance import Relevance
from sparktrain.data.heads.robust import RobustNormalizer
from sparktrain.data.heads.targets import Targets, not_numeric
from sparktrain.data.heads.tensors import TensorLabels
from sparktrain.data.heads.unlabelled import Unlabelled
from sparktrain.data.normalize import AutoNormalizer, ByMeanNormalizer, NoNormalizer, for_targets, normalizer_for
from sparktrain.data.sql_types.collations import collation_of
from sparktrain.errors import DataError


def no_heads(schema: pa.Schema, options: ColumnOptions) -> Mapping[str | None, Names]:
    if options.label is not None and (options.label != "label" or "label" in schema.names):
        raise ValueError(
            f"Implicit pairs have no label, but label is {options.label!r}. Pass label=None, and give any strength "
            "of a pair as sample_weight."
        )
    return {}


def named_heads(schema: pa.Schema, options: ColumnOptions, needs: Needs) -> Mapping[str | None, Names]:
    """The label's columns by head."""
    if needs.task == NoLabels.task:
        return no_heads(schema, options)
    if options.label is None and needs.may_have_own_loss:
        if options.features is None and "label" in schema.names:
            raise ValueError("With label=None the column 'label' would be a feature. Drop it, or pass features=.")
        return {}
    if options.label is None and needs.takes_named_tensors:
        raise ValueError("label=None is for a TorchModel without loss=, whose module returns its loss. Name the label.")
    if options.label is None and needs.ids and needs.ids.is_pair:
        raise ValueError("label=None is for pairs without ratings. Pass implicit=True, or name the ratings' column.")
    return by_name(options.label)


def require_exposure(schema: pa.Schema, name: str, labels: list[str], needs: Needs) -> None:
    checks.instance("exposure", name, str, "the name of a column")
    if not needs.objective.has_log_link:
        raise ValueError('exposure is for a regression with loss="poisson", "gamma" or "tweedie". Set one of those.')
    require_columns(schema.names, [name], "The exposure column")
    if name in labels:
        raise DataError(f"Column {name!r} is both the label and the exposure. Name another column for one of them.")
    if not arrow.is_number(kind := schema.field(name).type):
        raise DataError(f"The exposure column {name!r} is {kind}, but exposures must be numbers. Cast it.")


def require_query(schema: pa.Schema, name: str | None, labels: list[str], needs: Needs) -> None:
    if needs.task != Relevance.task:
        if name is not None:
            raise ValueError("query is for a TabularRanker. Use that, or leave query out.")
        return
    if name is None:
        raise ValueError('A ranker needs the column that says which rows compete. Pass it, as in query="search_id".')
    checks.instance("query", name, str, "the name of a column")
    require_columns(schema.names, [name], "The query column")
    if name in labels:
        raise DataError(f"Column {name!r} is both the label and the query. Name another column for one of them.")
    if pa.types.is_nested(kind := schema.field(name).type):
        raise DataError(f"The query column {name!r} is {kind}. Name a column with one value in each row.")


def tensor_column(schema: pa.Schema, name: str, key: str) -> TensorColumn:
    kind = schema.field(name).type
    if not (arrow.is_number(kind) or arrow.is_vector(kind)):
        remedy = "Decode or convert it into numbers or an array of them"
        if is_word_list(kind):
            remedy = "Give each of its strings a number from 0 up, as with F.transform and a map from tag to index"
        if is_time(kind):
            remedy = f"Convert it, or put it in a list to have it encoded: features={{{key!r}: [{name!r}]}}"
        raise DataError(f"Column {name!r} is {kind}, but a named tensor holds numbers. {remedy}.")
    return TensorColumn.for_type(name, kind)


def plan_heads(
    schema: pa.Schema, heads: Mapping[str | None, Names], options: ColumnOptions, needs: Needs
) -> list[Head]:
    tasks = by_name(needs.task) if isinstance(needs.task, Mapping) else dict.fromkeys(heads, needs.task)
    if set(tasks) != set(heads):
        raise ValueError(f"task and loss name the outputs {list(tasks)}. Pass label= a dict with those same keys.")
    labels: list[Head] = [] if heads else [Unlabelled() if needs.may_have_own_loss else NoLabels()]
    for head, given in heads.items():
        names = column_names("label", given)
        kind = schema.field(names[0]).type
        if head is not None and isinstance(given, str) and (arrow.is_vector(kind) or arrow.is_list(kind)):
            labels.append(TensorLabels(tensor=tensor_column(schema, given, head), task=tasks[head]))
        elif tasks[head] == Relevance.task and options.query is not None:
            if len(names) > 1:
                raise DataError(f"A ranker needs one column of relevance, but label is {checks.listing(names)}.")
            Relevance.require_type(names[0], kind)
            collation = collation_of(schema.field(options.query))
            labels.append(Relevance(columns=names, query=options.query, collation=collation))
        elif tasks[head] == "classification":
            if needs.is_task_a_guess and pa.types.is_floating(kind):
                raise ValueError(
                    f'Column {names[0]!r} may hold classes or amounts. Pass task="classification" or "regression".'
                )
            are_flags = len(names) > 1 and all(arrow.is_number(schema.field(name).type) for name in names)
            is_multi_label = are_flags and not needs.takes_named_tensors
            labels.append(MultiLabels(columns=names) if is_multi_label else _classes(schema, names))
        else:
            labels.append(_targets(schema, names, options, needs))
    if options.class_weight is not None:
        check_class_weight(options.class_weight, labels)
    is_asked = not (checks.is_auto(options.normalize_target) or options.normalize_target == "none")
    if is_asked and not any(isinstance(head, Targets) for head in labels):
        raise ValueError("normalize_target is for a regression on columns, and there is none. Leave the option out.")
    return labels


def check_class_weight(class_weight: ClassWeight, labels: list[Head]) -> None:
    if len(labels) > 1 or not isinstance(labels[0], ClassLabels):
        raise ValueError("class_weight is for a classifier with one label. Use sample_weight.")
    if isinstance(class_weight, Mapping):
        for value, weight in class_weight.items():
            checks.number(f"class_weight[{value!r}]", weight)
    elif class_weight != "balanced":
        raise ValueError(f'class_weight must be "balanced" or a dict by class, but it is {class_weight!r}.')


def _classes(schema: pa.Schema, names: list[str]) -> ClassLabels:
    if len(names) > 1 or pa.types.is_nested(schema.field(names[0]).type):
        raise DataError(
            f"A classifier needs one label column with one value a row, but {checks.listing(names)} gives several. "
            "Give each row's class itself, not a one-hot vector; for several numeric targets, use a regressor. "
            "A built-in classifier also takes a list of columns of 0 and 1. "
            "For a TorchModel with an array of labels in each row, pass label= a dict."
        )
    return ClassLabels(columns=names, collation=collation_of(schema.field(names[0])))


def _targets(schema: pa.Schema, names: list[str], options: ColumnOptions, needs: Needs) -> Targets:
    kinds = [schema.field(name).type for name in names]
    for name, kind in zip(names, kinds, strict=True):
        if not (arrow.is_number(kind) or arrow.is_vector(kind)):
            raise not_numeric(name, kind)
    choice, objective = options.normalize_target, needs.objective
    is_scalar = len(names) == 1 and arrow.is_number(kinds[0])
    if (objective.has_log_link or objective.levels) and not is_scalar:
        raise DataError(
            f'loss="{objective.name}" is for one column of numbers, but {checks.listing(names)} gives several. '
            "Fit a model for each."
        )
    if objective.has_log_link:
        if not (checks.is_auto(choice) or choice == "none"):
            raise ValueError(f'loss="{objective.name}" scales its targets itself. Leave normalize_target out.')
        scaling = ByMeanNormalizer() if needs.has_intercept and choice != "none" else NoNormalizer()
        return Targets(columns=names, normalizer=scaling, objective=objective, exposure=options.exposure)
    if checks.is_auto(choice):
        choice = "standard" if needs.has_intercept else AutoNormalizer(centre=False)
        if objective.is_robust:
            choice = RobustNormalizer(is_linear=needs.is_linear, centre=needs.has_intercept)
        if needs.takes_named_tensors:  # The module may end in a softplus or a sigmoid: only shrink large targets.
            choice = AutoNormalizer(centre=False, least_divisor=1.0)
        choice = "none" if options.normalize == "none" or not needs.may_scale_targets else choice
    normalizer = for_targets("normalize_target", normalizer_for("normalize_target", choice))
    return Targets(columns=names, normalizer=normalizer, is_scalar=is_scalar, objective=objective)
