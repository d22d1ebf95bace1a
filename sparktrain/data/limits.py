"""The stated limits on input. Each is checked while the data is first read."""

MAX_WIDTH = 5_000_000  # Encoded features: every round sends all their weights through the driver.
MAX_CATEGORIES = 10_000  # In one column that is not hashed.
MAX_CLASSES = 2_000
MAX_HASH_BUCKETS = 2**22
