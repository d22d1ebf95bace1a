"""What the command says on stderr."""

from __future__ import annotations

import re
import sys

# The library names its options as Python spells them.
_AS_FLAGS = {
    r"leave it out of features if it is one": "pass --drop if it is one, or --hash-features if it is free text",
    r"([Ll])eave it out of features": r"\1eave it out with --drop",
    r"hash_features=\[('[^']*')\]": r"--hash-features \1",
    r"\b(hash_features|checkpoint_dir|num_workers|sample_weight|class_weight|batch_size|resume|trust)=(True)?": (
        lambda match: f"--{match[1].replace('_', '-')}{'' if match[2] else ' '}"
    ),
    r'exchange="(\w+)"': r"--exchange \1",
    r"use a regression such as MLPRegressor": "pass --task regression",
    r"use a classifier such as MLPClassifier or LogisticRegression": "pass --task classification",
    r'Use ParameterAveragingTrainingMaster, whose "tree" exchange': "Use --exchange tree, which",
    r"that fitted\.save wrote": "that sparktrain train wrote",
}


def say(text: object) -> None:
    print(f"sparktrain: {text}", file=sys.stderr, flush=True)


def in_flags(message: object) -> str:
    text = str(message)
    for pattern, flag in _AS_FLAGS.items():
        text = re.sub(pattern, flag, text)  # type: ignore[call-overload]
    return text


def spark_cause(error: Exception) -> str:
    """The innermost message of an error from the JVM, without its stack."""
    text = str(error)
    causes = re.findall(r"^(?:Caused by)?: (?:[\w.$]+: )?(.+)", text, re.M)
    return (causes[-1] if causes else text.strip().partition("\n")[0])[:1000]
