import datetime
import pickle
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import ratings, wrapper

import sparktrain as st
from sparktrain.data import limits, vocabulary
from sparktrain.data.vocabulary import IdCounts, Vocabulary

SMALL = st.TabularClassifier(hidden_layer_sizes=[16], embedding_size=4, ensemble_size=2)
KINDS = {
    "text": lambda n: "é" * (n % 20) + str(n),
    "huge": lambda n: 2**62 + n,
    "float": lambda n: n / 10,
    "bytes": lambda n: bytes(n),
    "decimal": lambda n: Decimal(n) / 100,
    "date": lambda n: datetime.date(2020, 1, 1) + datetime.timedelta(n),
    "time": lambda n: datetime.datetime(2020, 1, 1) + datetime.timedelta(microseconds=n),
    "boolean": lambda n: n % 2 == 0,
}


def test_counts_merge_to_those_of_a_counter_in_any_grouping():
    random = np.random.default_rng(0)
    batches = [["\0" * (n % 11) + "x" * (n // 11) for n in random.integers(400, size=50)] for _ in range(30)]
    whole = None
    for number, batch in enumerate(batches):
        ids, counts = zip(*Counter(batch).items(), strict=True)
        own = IdCounts.of(pa.array(["cut", *ids])[1:], np.array(counts), 1)
        whole = own if whole is None else own.merge(whole) if number % 2 else whole.merge(own)
        whole = pickle.loads(pickle.dumps(whole)) if number == 20 else whole
    assert dict(zip(whole.whole.ids.to_pylist(), whole.whole.counts, strict=True)) == Counter(
        np.array(batches, "O").flat
    )
    assert whole.nulls == 30


def test_an_id_that_shares_anothers_hash_is_not_taken_for_it(monkeypatch):
    monkeypatch.setattr(vocabulary, "hashes_of", lambda ids: np.array([len(each) for each in ids.to_pylist()], "u8"))
    known = Vocabulary(ids=pa.array(["ab", "c"]), counts=np.ones(3))
    assert known.rows_of(pa.array(["c", "d", None, "ab", "long"])).tolist() == [2, 0, 0, 1, 0]


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_ids_of_any_scalar_type_come_back_as_they_were(make):
    rows = ratings(300, items=25)
    table = pa.table({"user": rows.user, "item": [make(each) for each in rows["item"].tolist()], "label": rows.label})
    fitted = wrapper().fit(st.MatrixFactorization(rank=2), table, epochs=1)
    assert set(fitted.embeddings("item")["id"].to_pylist()) == set(table["item"].to_pylist())
    assert len(set(fitted.predict(table.set_column(0, "user", pa.array(["u1"] * 300))))) == len(set(table["item"]))
    assert len(fitted.recommend("u1", k=2)) == 2


def test_the_vocabulary_does_not_depend_on_order_or_workers():
    rows, model = ratings(), st.MatrixFactorization(rank=2)
    one = wrapper(num_workers=1, batch_size=500).fit(model, rows, epochs=1)
    other = wrapper(num_workers=3, batch_size=500).fit(model, [rows[:1000:-1], rows[:1001]], epochs=1)
    assert one.embeddings("user")["id"] == other.embeddings("user")["id"]


def test_more_ids_than_the_limit_are_refused_with_the_advice_to_hash(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IDS", 100)
    with pytest.raises(st.DataError, match=r"'user' has more than 100 different values.*hash_features=\['user'\]"):
        wrapper().fit(st.MatrixFactorization(), ratings())


def shops(rows, seed=0, shops=1500):
    shop = np.random.default_rng(seed).integers(shops, size=rows)
    return pd.DataFrame({"x": np.arange(rows) % 7.0, "shop": [f"s{each}" for each in shop], "label": shop % 2})


def test_a_network_for_tables_embeds_many_values_and_rare_ones_share_the_unknown_row():
    rows = pd.concat([shops(12_000), pd.DataFrame({"x": 1.0, "shop": [f"once{n}" for n in range(400)], "label": 1})])
    fitted = wrapper(batch_size=100).fit(SMALL, rows, epochs=4, validation=0)
    assert [each["kind"] for each in fitted.describe_columns()] == ["number", "id"]
    assert set(fitted.embeddings("shop")["id"].to_pylist()) == set(rows.shop[rows.shop.duplicated()])
    assert fitted.evaluate(shops(1000, seed=1))["accuracy"] > 0.97
    odd = fitted.predict_proba({"x": [1.0] * 3, "shop": ["once0", "never", None]})[:, 1]
    assert odd == pytest.approx(odd[0], rel=1e-5) and 0.5 < odd[0] < 0.8
    assert next(iter(fitted.feature_importance(rows[:500]))) == "shop"
    chances = fitted.predict_proba(rows[:5])
    assert fitted.explain(rows[:5]).sum(axis=1).tolist() == pytest.approx(np.log(chances[:, 1] / chances[:, 0]), 1e-4)


@pytest.mark.parametrize("as_id", [str, int])
def test_an_array_is_a_bag_whose_order_plays_no_part(as_id):
    random = np.random.default_rng(0)
    bags = [random.choice(20, random.integers(4), replace=False).tolist() for _ in range(1500)]
    rows = {"tags": [list(map(as_id, each)) for each in bags], "label": [int(3 in each) for each in bags]}
    fitted = wrapper(batch_size=30).fit(SMALL, rows, categorical=["tags"], epochs=8)
    assert fitted.evaluate(rows)["accuracy"] > 0.98
    a, b, new = map(as_id, (3, 4, 99))
    found = fitted.encode(pd.DataFrame({"tags": [[a, b], [b, a], [], None, [new, None]]})).toarray()
    assert (found[0] == found[1]).all() and found[0].max() == 0.5 and found[2:, 0].tolist() == [1, 1, 1]


def test_a_network_for_tables_learns_the_interaction_of_two_ids():
    rows, test = (ratings(size, 1100, 1100, seed) for size, seed in ((50_000, 0), (1000, 1)))
    model = st.TabularRegressor(hidden_layer_sizes=[16], ensemble_size=1)
    fitted = wrapper(batch_size=256).fit(model, rows, categorical=["item"], epochs=4)
    assert fitted.evaluate(test)["rmse"] < 0.4  # Without it, the best is 1.
