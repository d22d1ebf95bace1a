"""Under Spark Connect a model travels inside the tasks' functions, which the JVMs copy many times over."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from sparktrain.errors import TrainingError
from sparktrain.spark.session.cluster import Cluster

_MIB = 2**20
LARGEST_SHARED_BYTES = 120 * _MIB  # A request may have 128 MB.
_COPIES_ON_THE_DRIVER, _COPIES_IN_A_TASK = 16, 8


def require_heap(cluster: Cluster, size: int, workers: int) -> None:
    """Refuse a function of that many bytes that would not fit the heaps, as far as the server tells their sizes."""
    if not _MIB < size <= LARGEST_SHARED_BYTES:  # No heap helps a larger one, which has its own refusal.
        return

    def setting(name: str, default: str = "") -> str:
        with suppress(Exception):  # A managed server may hide it.
            return cluster.session.conf.get(name, default) or ""
        return ""

    if setting("spark.master").partition("[")[0] == "local":
        copies = _COPIES_ON_THE_DRIVER + _COPIES_IN_A_TASK * min(workers, cluster.slots)
        heaps = [("driver", setting("spark.driver.memory", "1g"), copies)]
    else:
        copies = _COPIES_IN_A_TASK * min(workers, int(setting("spark.executor.cores") or 1))
        heaps = [
            ("driver", setting("spark.driver.memory"), _COPIES_ON_THE_DRIVER),
            ("executor", setting("spark.executor.memory"), copies),
        ]
    if wanted := [
        f"spark.{role}.memory={math.ceil(1.25 * copies * size / _MIB)}m or more (it is {heap})"
        for role, heap, copies in heaps
        if copies * size > _bytes(heap)
    ]:
        raise TrainingError(
            f"The model and its optimizer's state take {size / _MIB:,.0f} MB, of which a Spark Connect server makes "
            f"many copies. Start the server with {' and '.join(wanted)}, or use a classic session."
        )


def _bytes(memory: str) -> float:
    found = re.match(r"\s*(\d+)\s*([kmgt]?)", memory.lower())
    return int(found[1]) * 1024 ** ("kmgt".index(found[2] or "m") + 1) if found else math.inf
