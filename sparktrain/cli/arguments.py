"""The flags, and the config file that may hold them. Spark is imported late, so that ``--help`` is quick."""

from __future__ import annotations

import argparse
import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from sparktrain import checks
from sparktrain.data.heads.losses import kinds as losses
from sparktrain.errors import needing, option
from sparktrain.version import VERSION

_OF_FIT = ("normalize", "normalize_target")
_EXAMPLE = """example:
  sparktrain train homes.csv --label price --out model
  sparktrain evaluate model test.csv --json
  sparktrain predict model new.csv --out priced.csv
  sparktrain export model --out model.onnx

exit codes: 0 done, 1 training or Spark failed, 2 a bad flag or input, 130 interrupted"""


def names_in(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, but got {text!r}")
    return int(text)


def _character(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "none": ""}.get(text, text)
    if len(character) > 1:
        raise argparse.ArgumentTypeError(f"needs one character or the word tab, but got {text!r}")
    return character


def _date_format(text: str) -> str:
    if not ("y" in text and "M" in text) or set(text) & set("YD%"):
        raise argparse.ArgumentTypeError(f"needs d for the day, M for the month and y for the year, but got {text!r}")
    return text


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"needs KEY=VALUE, but got {text!r}")
    return name, value


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = (reading := parser.add_argument_group("reading data")).add_argument
    add("--format", choices=["csv", "parquet", "json", "libsvm", "table"], help="by default, told from the data")
    add("--columns", type=names_in, metavar="A,B", help="the names of all columns, for a CSV file with no header")
    add("--sep", type=_character, metavar="CHAR", help="the separator; by default, told from the first rows")
    add("--null-value", action="append", default=[], metavar="TEXT", help="text that means missing; may be repeated")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark; by default, told from the numbers")
    add("--date-format", type=_date_format, metavar="PATTERN", help="how dates are spelled, such as d/M/yyyy or M/d/yy")
    add("--skip-rows", type=_count, metavar="N", help="rows to skip at the top, not counting empty ones")
    add("--quote", type=_character, default='"', metavar="CHAR", help="the quote mark, or none")
    add("--escape", type=_character, metavar="CHAR", help="what stands before a quote in quotes (default: a quote)")
    add("--encoding", default="UTF-8", metavar="NAME", help="of a CSV file, such as windows-1252 (default: UTF-8)")
    add = reading.add_mutually_exclusive_group().add_argument
    add("--keep-case", action="store_true", help="keep apart categories that differ only in letter case or the like")
    add("--merge-case", action="store_true", help="read such categories as one")
    add = parser.add_argument_group("running").add_argument
    add(
        "--master",
        metavar="URL",
        help="the Spark master, or sc://HOST for Connect (default: spark-submit's, or else local Spark)",
    )
    add("--conf", type=_setting, action="append", default=[], metavar="KEY=VALUE", help="a Spark setting")
    add("--config", metavar="FILE", help="a JSON file of flags and of the master's options; flags given here win")
    add("--debug", action="store_true", help="show Spark's warnings and full tracebacks")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("columns").add_argument
    add("--label", metavar="COLUMN", help="the column to predict, or several as A,B (default: label)")
    add("--query", metavar="COLUMN", help="rank the rows that have the same value here, by a label of relevance")
    add("--task", choices=["classification", "regression"], help="by default, told from the label's values")
    add("--drop", type=names_in, default=[], metavar="A,B", help="columns that are not features")
    add("--categorical", type=names_in, default=[], metavar="A,B", help="columns of codes, and not of amounts")
    add("--hash-features", type=names_in, default=[], metavar="A,B", help="columns of very many values, to be hashed")
    add("--sample-weight", metavar="COLUMN", help="a column of weights")
    add("--exposure", metavar="COLUMN", help="a column that the mean is in proportion to, as with --loss poisson")
    add("--class-weight", choices=["balanced"], help="give each class the same total weight")
    add = parser.add_argument_group("a recommender, from a log of events with no label").add_argument
    add("--user", metavar="COLUMN", help="who did something")
    add("--item", metavar="COLUMN", help="what they did it with")
    add("--order", metavar="COLUMN", help="a time or a number that puts a user's events in order")
    add("--describe", type=names_in, metavar="A,B", help="columns that describe the item")
    add = parser.add_argument_group("the model").add_argument
    add(
        "--model",
        choices=["tabular", "mlp", "linear", "logistic", "svm"],
        help="(default: tabular, or linear on a parameter server)",
    )
    add("--hidden-layers", type=names_in, metavar="N,N", help="a network's layer sizes (an MLP's default: 128,64)")
    add("--loss", choices=[kind.name for kind in losses.KINDS], help="a regression's loss (default: squared)")
    add("--quantiles", type=names_in, metavar="Q,Q", help="the levels for --loss quantile, such as 0.1,0.5,0.9")
    add("--power", type=float, metavar="X", help="the power for --loss tweedie, between 1 and 2 (default: 1.5)")
    add("--delta", type=float, metavar="X", help="the error at which --loss huber turns straight")
    add("--increasing", type=names_in, metavar="A,B", help="numbers with which the prediction must never fall")
    add("--decreasing", type=names_in, metavar="A,B", help="numbers with which the prediction must never rise")
    add("--l1", type=float, metavar="X", help="a linear model's L1 penalty")
    add("--l2", type=float, metavar="X", help="the L2 penalty of an MLP or a linear model")
    add("--init-from", metavar="MODEL", help="train this saved model further")
    add = parser.add_argument_group("training (what is not given is chosen from the data's size)").add_argument
    add("--epochs", type=_count, metavar="N", help="passes over the rows")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add("--validation", metavar="DATA", help="data to score after each epoch, or a fraction to hold out")
    add("--validation-group", metavar="COLUMN", help="hold out whole groups of this column's values")
    add("--validation-time", metavar="COLUMN", help="hold out the latest rows by this column")
    add("--patience", type=_count, metavar="N", help="stop after this many epochs with no better validation loss")
    add(
        "--exchange",
        choices=["tree", "allreduce", "auto", "parameter-server"],
        help="how rounds travel (default: tree)",
    )
    add("--num-workers", type=_count, metavar="N", help="how many shards are trained")
    add("--batch-size", type=_count, metavar="N", help="rows in a worker's minibatch")
    add("--averaging-frequency", type=_count, metavar="N", help="minibatches in a round")
    add("--learning-rate", type=float, metavar="X", help="a constant rate, for Adam or the config's optimizer")
    add("--checkpoint-dir", metavar="FOLDER", help="where to keep checkpoints")
    add("--checkpoint-every", type=_count, metavar="N", help="rounds between checkpoints")
    add("--resume", action="store_true", help="go on from the latest checkpoint; with none, start afresh")
    add("--quiet", action="store_true", help="show no progress")


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="sparktrain",
        description="Train a model on a file or a table with Spark, and use it.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sparktrain {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in (
        ("train", "train a model and save it"),
        ("evaluate", "print a model's metrics on labelled data"),
        ("predict", "write the data with a model's predictions"),
        ("recommend", "write the best items for each user in the data"),
    ):
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)
        add = command.add_argument
        if name != "train":
            add("saved", metavar="MODEL", help="the folder that train wrote")
        add("data", metavar="DATA", help="a Parquet, CSV, JSON lines or LIBSVM file or folder, or a catalog table")
        if name in ("predict", "recommend"):
            add("--out", required=True, metavar="PATH", help="a .csv, .tsv, .jsonl or .parquet file, or a folder")
            add("--out-format", choices=["csv", "json", "parquet"], help="of a folder (default: parquet)")
        if name == "recommend":
            add("-k", "--top", type=_count, default=10, metavar="N", help="items for each user (default: 10)")
            add("--items", metavar="DATA", help="the only items to recommend, with any columns that describe them")
            add("--exclude-history", action="store_true", help="leave out the items that a user has in the data")
        if name == "predict":
            add("--prediction-column", default="prediction", metavar="NAME", help="(default: prediction)")
            add("--probability-column", default="probability", metavar="NAME", help="(default: probability)")
        if name == "train":
            add("--out", required=True, metavar="MODEL", help="the folder to save the model in")
        if name == "evaluate":
            add("--by", metavar="COLUMN", help="give the metrics for each of this column's values")
        if name in ("train", "evaluate"):
            add("--report", metavar="FILE", help="write an HTML report")
            add("--json", action="store_true", help="print the results as JSON")
        add("--overwrite", action="store_true", help="replace output that exists")
        add("--trust", action="store_true", help="let a saved PyTorch model run its own code")
        if name == "train":
            _add_training(command)
        _add_shared(command)
    purpose = "write a model as an ONNX file that takes the raw columns"
    add = commands.add_parser("export", help=purpose, description=f"W{purpose[1:]}.", allow_abbrev=False).add_argument
    add("saved", metavar="MODEL", help="the folder that train wrote, on this machine")
    add("--out", required=True, metavar="FILE", help="the .onnx file")
    add("--preprocessed", action="store_true", help="start after steps that ONNX cannot express, such as hashing")
    add("--overwrite", action="store_true", help="replace output that exists")
    add("--trust", action="store_true", help="let a saved PyTorch model run its own code")
    add("--debug", action="store_true", help="show full tracebacks")
    return parser, dict(commands.choices)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the flags, with those of ``--config``. Its other keys go to ``fit_options`` and ``master_options``."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser, commands = parsers()
    early = argparse.ArgumentParser(prog="sparktrain", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    path, options = early.parse_known_args(words)[0].config, {}
    if path is not None and words[0] in commands.keys() - {"export"}:
        _add_shared(shared := argparse.ArgumentParser())  # Scoring takes only these, so one file serves all commands.
        trains = {action.dest for action in commands["train"]._actions if action.option_strings}
        flags = trains if words[0] == "train" else {action.dest for action in shared._actions}
        only_for_training = trains - flags
        for name, value in _read_config(path).items():
            if name in flags and not (name == "checkpoint_every" and isinstance(value, dict)):
                words[1:1] = _as_words(name, value)
            elif name not in only_for_training:
                options[name] = value
    args = parser.parse_args(words)
    known = [*vars(args), *_OF_FIT, *(_master_options() if options else ())]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"--config {path} has the unknown key {unknown[0]!r}.{checks.closest(unknown[0], known)}")
    args.fit_options = {name: options.pop(name) for name in _OF_FIT if name in options}
    args.master_options = options
    return args


def _master_options() -> list[str]:
    with needing("pyspark", "The command line"):
        from sparktrain.api.named_options import OPTIONS

    return OPTIONS


def _read_config(path: str) -> dict[str, object]:
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"--config {path} cannot be read as JSON: {error}") from None
    checks.instance(f"--config {path}", config, dict, 'an object, such as {"epochs": 5}')
    return {name.replace("-", "_"): value for name, value in config.items()}


def _as_words(name: str, value: object) -> list[str]:
    flag = option(name).flags
    if isinstance(value, bool) or value in (None, "auto"):
        return [flag] if value is True else []
    if name == "conf" and isinstance(value, dict):
        return [f"{flag}={key}={setting}" for key, setting in value.items()]
    if name == "null_value" and isinstance(value, list):
        return [f"{flag}={text}" for text in value]
    if isinstance(value, list):
        value = ",".join('"' + str(element).replace('"', '""') + '"' for element in value)
    return [f"{flag}={value}"]
