"""The stated limits on input. Each is checked while the data is first read."""

MAX_WIDTH = 5_000_000  # Encoded features: every round sends all their weights through the driver.
MAX_KEYS = 2**31 - 1  # The same on a parameter server. It is also the largest size of a Spark Vector.
MAX_CATEGORIES = 10_000  # In one column that is not hashed.
MAX_IDS = 20_000_000  # In one column whose values pick the rows of a table.
MAX_CATEGORY_BYTES = 10_000  # Of one category or class.
MAX_CLASSES = 2_000
MAX_HASH_BUCKETS = 2**22

USE_A_SERVER = f"A linear model takes {MAX_KEYS:,} with sparktrain.paramserver.ParameterServerTrainingMaster."


def server_hint(limit: int) -> str:
    return "" if limit == MAX_KEYS else f" {USE_A_SERVER}"
