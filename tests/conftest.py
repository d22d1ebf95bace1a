import pytest
from support import start_spark


@pytest.fixture(scope="session")
def spark():
    session = start_spark("local[2,2]")  # Two attempts for each task, so that tests can inject a fault.
    yield session
    session.stop()
