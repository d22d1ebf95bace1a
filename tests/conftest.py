import pytest
from support import leftovers, listening, own_threads, start_spark, wait_until


@pytest.fixture(scope="session")
def spark():
    session = start_spark("local[2,2]")  # Two attempts for each task, so that tests can inject a fault.
    yield session
    session.stop()


@pytest.fixture
def leaves_nothing(spark):
    """The test must leave no file, cached RDD, thread, job or port."""
    files, ports = leftovers(spark), listening()
    yield
    assert not own_threads()
    wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds() and listening() <= ports, 20)
    assert leftovers(spark) <= files
