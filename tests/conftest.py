import os
import signal
import sys
from pathlib import Path

import pytest
from support import leftovers, listening, own_threads, wait_until

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start dozens of short-lived JVMs, and this halves the CPU time of each.
QUICK = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC"
if (classes := Path(sys.prefix, "classes.jsa")).exists():  # From make test-cluster.
    QUICK += f" -XX:SharedArchiveFile={classes} -Xlog:disable"
os.environ["SPARK_DAEMON_JAVA_OPTS"] = QUICK
os.environ["SPARK_SUBMIT_OPTS"] = f'{QUICK} "-Dspark.executor.extraJavaOptions={QUICK}"'


@pytest.fixture(scope="session")
def spark(sparktrain_spark):
    return sparktrain_spark


@pytest.fixture
def leaves_nothing(spark):
    """The test must leave no file, cached RDD, thread, job or port."""
    files, ports = leftovers(spark), listening()
    yield
    assert not own_threads()
    wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds() and listening() <= ports, 20)
    assert leftovers(spark) <= files
