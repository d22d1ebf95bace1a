"""What the command says on stderr."""

from __future__ import annotations

import re
import sys


def say(text: object) -> None:
    print(f"sparktrain: {text}", file=sys.stderr, flush=True)


def spark_cause(error: Exception) -> str:
    """The innermost message of an error from the JVM, without its stack."""
    text = str(error)
    causes = re.findall(r"^(?:Caused by)?: (?:[\w.$]+: )?(.+)", text, re.M)
    return (causes[-1] if causes else text.strip().partition("\n")[0])[:1000]
