"""The entry point, which turns each way of ending into a message and an exit code."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence

from sparktrain.cli.arguments import parse
from sparktrain.cli.exporting import export
from sparktrain.cli.messages import say, spark_cause
from sparktrain.errors import TrainingError, in_flags, needing

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def _command(name: str) -> Callable[[Namespace], None]:
    if name == "export":
        return export
    with needing("pyspark", "The command line"):
        from sparktrain.cli import recommending, scoring, training
    return {
        "train": training.train,
        "evaluate": scoring.evaluate,
        "predict": scoring.predict,
        "recommend": recommending.recommend,
    }[name]


def main(argv: Sequence[str] | None = None) -> int:
    debug = False
    try:
        args = parse(argv)
        debug = args.debug
        command = _command(args.command)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {in_flags(message)}")
            command(args)
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except Exception as error:
        is_sparks = type(error).__module__.startswith(("py4j", "pyspark"))
        if debug or not (
            is_sparks or isinstance(error, ValueError | TypeError | OSError | ImportError | TrainingError)
        ):
            raise
        if is_sparks:
            say(f"error: Spark failed: {spark_cause(error)} (--debug shows more)")
        else:
            say("error: " + in_flags(error).partition("\n\nTraceback")[0])
        return FAILED if is_sparks or isinstance(error, TrainingError) else BAD_INPUT
    return 0
