"""Brings what an earlier release stored to today's format. No other file knows of an earlier one.

A step works on the tree that ``serialization.loaded`` gives: JSON's types with the arrays in their places, and a dict
with a ``type`` for each object. It imports none of today's classes, so it stays right when they change. It leaves a
tree of a later format as it is, because a pipeline's Params do not say which format they have.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

FORMAT_VERSION = 10
Node = dict[str, Any]

_COLUMNS = ("Number", "Vector", "Category", "Hashed", "Id", "Time", "Raw", "Tensor", "WideVector", "WideHashed")
RENAMED = {f"{kind}Feature": f"{kind}Column" for kind in _COLUMNS}
_LOSSES = {
    "squared": "SquaredError",
    "absolute": "AbsoluteError",
    "huber": "HuberLoss",
    "quantile": "PinballLoss",
    "poisson": "PoissonDeviance",
    "gamma": "GammaDeviance",
    "tweedie": "TweedieDeviance",
}
# For the classes that are only ever pickled: the attributes that they have gained, each with its old behaviour.
ADDED_ATTRIBUTES: dict[str, Node] = {
    "TorchModel": {
        "preprocess": None,
        "attachments": [],
        "_copies": None,
        "hidden_matrices": [],
        "id_inputs": [],
        "pad_tokens": {},
        "sees_padding": False,
        "row_tables": [],
        "row_rate": 0.0,
        "first_rows": {},
        "ignores_masks": False,
        "shared_ids": [],
        "micro_batch_size": None,
        "language": None,
        "output_widths": {},
        "products": 0.0,
        "splits_by_length": False,
    },
    "KerasModel": {"_is_float16": False},
}


def _weights_as_a_row_table(state: Node) -> Node:
    table = {"type": "RowTable", "keys": state["keys"], "values": state["parameters"]}
    empty = {
        "parameters": np.zeros(0, np.float32),
        "buffers": np.zeros(0, np.float32),
        "counters": np.zeros(0, np.int64),
    }
    return {"type": "State", **empty, "tables": [{**table, "optimizer_states": state["servers"]}]}


def _with_every_token_in_lower_case(column: Node) -> Node:
    return {"folds": "all", **column}


def _without_compiled_wrappers(model: Node) -> Node:
    """Tensors were named by way of ``torch.compile``'s wrappers, and a module in one was trained without masks."""
    names = {
        part: [[name.replace("_orig_mod.", ""), value] for name, value in model[part]]
        for part in ("trained", "buffers", "frozen")
    }
    return {**model, **names, **({"ignores_masks": True} if model["class_name"] == "OptimizedModule" else {})}


def _as_a_class_for_each_loss(objective: Node) -> Node:
    options = {name: objective[name] for name in ("quantiles", "power", "delta") if objective[name] is not None}
    return {"type": _LOSSES[objective["loss"]], **options}


def _with_the_losses_options(model: Node) -> Node:
    if "objective" not in model:
        return model
    options, others = dict(model["objective"]), {name: value for name, value in model.items() if name != "objective"}
    kind = options.pop("type")
    return {**others, **options, "loss": next(name for name in _LOSSES if _LOSSES[name] == kind)}


def _with_digests_for_names(encoder: Node) -> Node:
    def digests(names: pa.Array) -> pa.Array:
        if not pa.types.is_string(names.type):
            return names
        found = [name and hashlib.blake2b(name, digest_size=8).digest() for name in names.cast(pa.binary()).to_pylist()]
        return pa.array([digest and int.from_bytes(digest, "big") for digest in found], pa.uint64())

    layouts = encoder.get("layouts") or {}
    pairs = layouts["pairs"] if layouts.get("type") == "pairs" else layouts.items()
    return {**encoder, "layouts": {"type": "pairs", "pairs": [[column, digests(names)] for column, names in pairs]}}


def _with_outliers_in_float32(column: Node) -> Node:
    """A vector was treated in float32 even beside other columns, and a checkpoint's checksums hold those very bits."""
    if not (outliers := column.get("outliers")):
        return column
    with np.errstate(over="ignore"):
        bounds = None if outliers["bounds"] is None else outliers["bounds"].astype(np.float32).astype(np.float64)
    placeholders = [[*own[:4], own[4] and float(np.float32(own[4])), *own[5:]] for own in outliers["placeholders"]]
    return {**column, "outliers": {**outliers, "bounds": bounds, "placeholders": placeholders}}


# For each format, by today's name of the type: what turns an object of any earlier format into one of that format.
STEPS: dict[int, dict[str, Callable[[Node], Node]]] = {
    7: {
        "SparseState": _weights_as_a_row_table,
        "HashedColumn": _with_every_token_in_lower_case,
        "WideHashedColumn": _with_every_token_in_lower_case,
        "StoredTorchModel": _without_compiled_wrappers,
    },
    8: {
        "Objective": _as_a_class_for_each_loss,
        **dict.fromkeys(["LinearRegression", "MLPRegressor", "TabularRegressor"], _with_the_losses_options),
        "Encoder": _with_digests_for_names,
        "VectorColumn": _with_outliers_in_float32,
    },
}


def upgraded(tree: Any, version: int = 1) -> Any:
    """Take each object of the tree through the steps after that version, the inner objects first."""
    if isinstance(tree, list):
        return [upgraded(item, version) for item in tree]
    if not isinstance(tree, dict):
        return tree
    node = {name: upgraded(value, version) for name, value in tree.items()}
    if isinstance(node.get("type"), str):
        node["type"] = RENAMED.get(node["type"], node["type"])
        for steps in (steps for reached, steps in STEPS.items() if reached > version):
            node = steps[node["type"]](node) if node["type"] in steps else node
    return node


def upgraded_model(parts: Node, notes: Node, version: int) -> tuple[Node, Node]:
    """Upgrade a saved model or a checkpoint."""
    if version == FORMAT_VERSION:
        return parts, notes
    parts = upgraded(parts, version)
    if version < 8 and parts["model"]["type"] in ("TabularClassifier", "TabularRegressor", "MatrixFactorization"):
        inputs = [{**part, "keeps_codes": True} for part in parts["encoder"]["inputs"]]
        parts = {**parts, "encoder": {**parts["encoder"], "inputs": inputs}}
    if version < 8 and "identity" in notes:
        notes = {**notes, "identity": _upgraded_identity(notes["identity"], notes["checkpoint_version"])}
        if "outer_optimizer" in notes["config"]:
            notes["config"] = {**notes["config"], "rollback": parts["state"].get("guard") is not None}
    if version < 9 and "identity" in notes and notes["identity"]["options"]["validation"] not in (None, "a table"):
        notes = {**notes, "identity": _with_any_hold_out(notes["identity"], parts["encoder"])}
        parts = {**parts, "resume": _without_validation_losses(parts["resume"], len(notes["history"]))}
    return parts, notes


def _without_validation_losses(resume: Node, epochs: int) -> Node:
    """Later epochs are scored on other rows, so the scores so far must not compete with theirs."""
    states = dict(resume["callback_states"])
    for key, state in states.items():
        if key == "KeepBest":
            states[key] = {**state, "passed_over": epochs}
        elif key.split()[0] == "EarlyStopping" and state.get("settings", {}).get("monitor", "").startswith("val_"):
            states[key] = {**state, "best": None}
    return {**resume, "callback_states": states}


def _upgraded_identity(identity: Node, checkpoint_version: int) -> Node:
    """A resumed fit is held against only those facts that the checkpoint has."""
    options, facts = identity["options"], dict(identity["model"])
    if "outer_optimizer" in options:
        options = dict.fromkeys(["row_learning_rate", "rollback", "prior_bias"], "auto") | options
    if checkpoint_version == 1 and options["the warm start"] is not None:  # It listed the model's, and not the rows'.
        del facts["the classes"]
    return {**identity, "options": options, "model": facts}


def _with_any_hold_out(identity: Node, encoder: Node) -> Node:
    """Other rows are held out now, so only all of them together can be compared."""
    facts = {name: fact for name, fact in identity["model"].items() if name != "the number of training rows"}
    features = sum(split.get("features", 0) for split in identity["rows"].values()) % 2**64
    rows = {"all": identity["rows"].get("all", {"features": features})}
    is_raw = encoder["inputs"][0].get("augments")  # Such rows are stored raw for training, but not for validation.
    return {**identity, "model": facts, "rows": {} if is_raw else rows}


def upgraded_stage(metadata: Node) -> Node:
    """A saved stage's metadata, with the defaults that keep the meaning that it had when it was saved.

    An estimator with no ``paramsVersion`` and no model trained an MLP, also on raw columns.
    """
    is_estimator = metadata["class"].endswith(("SparkTrainClassifier", "SparkTrainRegressor"))
    if "paramsVersion" in metadata or not is_estimator:
        return metadata
    return {**metadata, "defaultParamMap": {"hiddenLayers": [128, 64], **metadata["defaultParamMap"]}}
