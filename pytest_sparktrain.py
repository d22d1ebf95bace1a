"""sparktrain's pytest plugin. It stands outside the package, so that a suite which does not use it imports nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest


@pytest.fixture(scope="session")
def sparktrain_spark() -> Iterator[Any]:
    """A fast local Spark session. If the suite has already started one, it is that one, and is left running."""
    from pyspark.sql import SparkSession

    from sparktrain.testing import local_session

    if (active := SparkSession.getActiveSession()) is not None:
        yield active
        return
    session = local_session()
    yield session
    session.stop()
