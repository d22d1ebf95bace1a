"""One Keras MLP on Fashion-MNIST, by sparktrain and by Elephas, each in its fastest settings that are accurate enough.

Usage: keras_race.py PYTHON, which is that of an environment with Elephas.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import fashion_mnist, report, write_parquet

ACCURACY = 0.87
# The mode, the batch size, the peak rate and the epochs. The first fit only warms the session.
OURS = [["tuned", 256, 0.005, 1], ["default", 256, 0.005, 3], ["tuned", 128, 0.003, 2]]
OURS += [["tuned", 256, 0.003, 3], ["tuned", 256, 0.004, 3], ["tuned", 320, 0.004, 3]]
ELEPHAS = [["synchronous", 256, 0.005, 1], ["synchronous", 256, 0.003, 4], ["asynchronous", 128, 0.001, 3]]
ELEPHAS += [["asynchronous", 256, 0.002, 2], ["asynchronous", 256, 0.002, 3], ["asynchronous", 384, 0.002, 4]]


def fastest(python: str, backend: str, folder: Path, candidates: list[list[Any]]) -> tuple[float, float]:
    """The seconds of the first fit, and of the fastest other one that reaches the accuracy."""
    command = [python, str(Path(__file__).with_name("keras_fits.py")), str(folder), json.dumps(candidates)]
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    first, *fits = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    print(first, *fits, sep="\n", flush=True)
    reached = [each["seconds"] for each in fits if each["accuracy"] >= ACCURACY]
    return first["seconds"], min(reached) if reached else sys.exit(f"No fit on {backend} reached {ACCURACY}.")


def main(folder: Path, python: str) -> None:
    write_parquet(folder, *fashion_mnist("train"), 2)
    ours, theirs = fastest(sys.executable, "torch", folder, OURS), fastest(python, "tensorflow", folder, ELEPHAS)
    print(f"A session's first fit, of one epoch: sparktrain {ours[0]:.1f} s, Elephas {theirs[0]:.1f} s")
    print(f"To {ACCURACY}: sparktrain {ours[1]:.1f} s, Elephas {theirs[1]:.1f} s")
    report({f"twice as fast as Elephas ({theirs[1] / ours[1]:.2f})": theirs[1] >= 2 * ours[1]})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "train"), sys.argv[1])
