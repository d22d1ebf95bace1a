"""Prints the reference from the docstrings and the flags: make reference"""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import sparktrain as st
from sparktrain.cli.arguments import parsers

MODULES = ["", ".torch", ".keras", ".paramserver", ".ml", ".mlflow", ".testing"]

# A method or property is in the manual only if it is named here, under one class. The others serve sparktrain itself.
MEMBERS = {
    "Callback": "on_fit_start on_round_end on_epoch_end on_fit_end on_fit_error",
    "CallbackContext": "state round epoch metrics model stop mark_best",
    "FittedModel": """flat_parameters named_parameters sparse_parameters classes feature_names describe_columns
        predict predict_proba encode to_torch to_keras to_onnx onnx_inputs
        transform evaluate drift feature_importance explain calibrate with_threshold
        embeddings recommend similar_items evaluate_ranking plot report save""",
    "Loader": "class_lengths fetch rows minibatches serve acknowledge drop snapshot restore",
    "LoaderMSEMixin": "nearest_class",
    "ModelUpdater": "open handle_push handle_pull model_segments snapshot restore nonzero_weights",
    "Normalizer": "named analyze merge normalize denormalize row_statistics",
    "ParallelWrapper": "fit stop_fit",
    "ParameterAveragingTrainingMaster": "fit add_hook remove_hook to_json from_json from_config",
    "ParameterAveragingTrainingResult": "updater_state score merge",
    "Persistable": "to_bytes from_bytes",
    "SparkTrainClassifierModel": "to_local predict evaluate",
    "SparkTrainHistoryRecommenderModel": "to_local",
    "SparkTrainRankerModel": "to_local predict evaluate",
    "SparkTrainRecommenderModel": """to_local userFactors itemFactors recommendForAllUsers recommendForAllItems
        recommendForUserSubset recommendForItemSubset""",
    "SparkTrainRegressorModel": "to_local predict evaluate",
    "SparkTrainingStats": "seconds to_pandas to_csv",
    "StatsStorage": "run_ids worker_ids latest_update updates_after subscribe",
    "StatsStorageRouter": "put_storage_meta_data put_static_info put_update",
    "Trainer": """fit_minibatch averaging_required feed_data_set feed_multi_data_set feed_stream get_model
        get_updater_params update_model_params update_updater_params update_model get_uuid start is_running
        wait_till_running wait_until_idle set_uncaught_exception_handler shutdown""",
    "TrainingHook": "pre_update post_update",
    "TrainingListener": "on_start on_step on_round_end on_result",
}


def call(name: str, thing: Any) -> str:
    """Return the name with its signature, without the types."""
    try:
        signature = inspect.signature(thing)
    except ValueError:
        return name
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    kept = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return name + str(inspect.Signature(kept)).replace("<factory>", "...")


def prose(doc: str | None) -> str:
    """Turn a docstring into Markdown: sections of arguments become lists, and the closing example a code block."""
    text, _, example = inspect.cleandoc(doc or "").partition("\n\nExample:\n")
    text = re.sub(r"^(\w+):$", r"\1:\n", text, flags=re.M)
    text = re.sub(r"^    (\**\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^ {4,}", "  ", text, flags=re.M).replace("``", "`")
    return f"{text}\n\n```pycon\n{textwrap.dedent(example)}\n```" if example else text


def members(name: str, kind: type) -> Iterator[str]:
    for attribute in MEMBERS.get(name, "").split():
        member = getattr(kind, attribute)
        title = call(attribute, member) if callable(member) else attribute
        yield f"#### `{title}`\n\n{prose(inspect.getdoc(member))}".strip()


def shared_members(kind: type, public: dict[str, Any]) -> Iterator[str]:
    """Link to the classes under which the members that ``kind`` inherits or shares are listed."""
    for name, listed in MEMBERS.items():
        other, link = public[name], f"[`{name}`](#{name.lower()})"
        if issubclass(other, kind) or MEMBERS.get(kind.__name__) == listed:
            continue
        own = inspect.getattr_static
        if issubclass(kind, other):
            yield f"It is a subclass of {link}."
        elif same := [f"`{member}`" for member in listed.split() if own(kind, member, None) is own(other, member)]:
            yield f"It shares these with {link}: {', '.join(same)}."


def sections() -> Iterator[str]:
    yield (
        "# Reference\n\n`make reference` builds this page from the docstrings and the flags. Its examples assume\n"
        "`import sparktrain as st`, and a Spark session named `spark`."
    )
    modules = [importlib.import_module(f"sparktrain{suffix}") for suffix in MODULES]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    for module in modules:
        yield f"## `{module.__name__}`\n\n{prose(module.__doc__)}"
        for name in module.__all__:
            thing = public[name]
            doc = "" if (thing.__doc__ or "").startswith(f"{name}(") else thing.__doc__
            yield f"### `{name}`" + ("" if thing is st.FittedModel else f"\n\n`{call(name, thing)}`")
            yield from filter(None, [prose(doc)])
            if inspect.isclass(thing):
                yield from shared_members(thing, public)
                yield from members(name, thing)
        if module.__name__ == "sparktrain.ml":
            both = [*module.SparkTrainClassifier().params, *module.SparkTrainRecommender().params]
            docs = {param.name: param.doc for param in both}
            params = [f"| `{name}` | {doc} |" for name, doc in docs.items()]
            short = [row for row in params if len(row) < 130]  # The long ones are Spark's own, which its manual has.
            yield "### Params\n\n| Param | Meaning |\n|---|---|\n" + "\n".join(short)
    shown = set()
    for name, command in parsers()[1].items():
        rows = []
        for action in command._actions[1:]:
            value = "\\|".join(action.choices) if action.choices else action.metavar or ""
            row = f"| `{' '.join([*action.option_strings, value]).strip()}` | {action.help} |"
            rows += [] if row in shown and action.option_strings else [row]
            shown.add(row)
        note = "" if name == "train" else " It also takes the flags of `train` for reading data and running."
        yield f"## `sparktrain {name}`\n\n{command.description}{note}\n\n| Flag | Meaning |\n|---|---|\n" + "\n".join(
            rows
        )


if __name__ == "__main__":
    print("\n\n".join(sections()))
