"""Searches for a ranker, and a hook that checks its minibatches."""

import numpy as np
import pandas as pd

import sparktrain as st

MODEL = st.TabularRanker(hidden_layer_sizes=[32], ensemble_size=2)


def searches(queries=300, seed=0):
    """Each has 1 to 19 rows, which lie all over the table. A row is good if it is cheap and of the searcher's taste."""
    random = np.random.default_rng(seed)
    search = random.permutation(np.repeat(np.arange(queries), 1 + np.arange(queries) % 19))
    price, brand = random.normal(size=len(search)), random.choice(["a", "b"], len(search))
    taste = random.choice(["a", "b"], queries)[search]
    label = np.digitize(2 * (brand == taste) - price + random.normal(0, 0.3, len(search)), [1, 2, 3])
    return pd.DataFrame({"search": search, "price": price, "brand": brand, "taste": taste, "label": label})


class QueryWatcher(st.TrainingHook):
    """Fails on a minibatch whose rows of some query are not those of a whole one."""

    def __init__(self, rows):
        self.wholes = {tuple(sorted(labels)) for _, labels in rows.groupby("search").label}

    def pre_update(self, minibatch, model):
        _, queries = np.unique(minibatch.labels[:, 1:], axis=0, return_inverse=True)
        for query in range(queries.max() + 1):
            assert tuple(sorted(minibatch.labels[queries.ravel() == query, 0])) in self.wholes
