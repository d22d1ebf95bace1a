"""A log of events in which both taste and order matter."""

import numpy as np
import pandas as pd

COLUMNS = {"features": ["user", "item"], "label": None}


def events(users=400, seed=0):
    """A user keeps to one of six shelves of ten items, and walks along it. The rows come in no order."""
    random = np.random.default_rng(seed)
    user, step = np.divmod(np.arange(users * 5), 5)
    shelf, place = random.integers(6, size=users)[user], (random.integers(10, size=users)[user] + step) % 10
    rows = pd.DataFrame({"user": user + 10_000 * seed, "item": [f"item {n}" for n in 10 * shelf + place], "step": step})
    return rows.assign(shelf=[f"shelf {number}" for number in shelf]).sample(frac=1, random_state=0)


def shelves(items):
    return [int(item.split()[1]) // 10 for item in items]
