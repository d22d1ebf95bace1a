import logging
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import Crash, wrapper

import sparktrain as st
from sparktrain.data import arrow
from sparktrain.data.encoding.planning import plan_encoder
from sparktrain.data.encoding.schema import ColumnOptions, Needs
from sparktrain.data.shards import choosing, row_hashes
from sparktrain.data.shards.chunks import Chunker
from sparktrain.data.shards.hold_out import HoldOut
from sparktrain.data.shards.tallies import MOST_BINS
from sparktrain.data.sql_types.collations import COLLATION
from sparktrain.data.vocabulary import digests_of
from sparktrain.parallel.backend import ThreadBackend

RANDOM = np.random.default_rng(0)
# A third of the rows are unique, a third come in threes, and a third are copies of four rows.
VALUES = np.r_[np.arange(300), np.arange(300, 400).repeat(3), np.arange(400, 404).repeat(75)]
TABLE = pd.DataFrame({"x": VALUES / 7, "word": [f"W{value % 5}" for value in VALUES], "label": VALUES % 3})


def cut(table, parts):
    return [table.iloc[rows] for rows in np.array_split(RANDOM.permutation(len(table)), parts)]


def counts(data, ratio=0.1):
    fitted = wrapper(batch_size=100).fit(st.LogisticRegression(), data, validation=ratio, epochs=1)
    return [fitted.class_balance[split]["counts"] for split in ("train", "validation")]


@pytest.mark.parametrize("seed", range(2))
def test_a_class_with_one_row_in_each_partition_gives_its_share(seed):
    x = np.random.default_rng(seed).normal(size=(10, 10))
    assert counts([pd.DataFrame({"x": part, "label": [1] + [0] * 9}) for part in x]) == [[81, 9], [9, 1]]


def test_a_class_keeps_a_training_row_and_tiny_classes_add_up_to_the_ratio():
    labels = np.repeat([0, 1, 2], [1, 2, 100])
    with pytest.warns(UserWarning, match="validation"):
        assert counts(pd.DataFrame({"x": np.arange(103.0), "label": labels}), 0.99) == [[1, 1, 1], [0, 1, 99]]
    with pytest.warns(UserWarning, match="validation"):
        _, held = counts(pd.DataFrame({"x": np.arange(900.0), "label": np.arange(900) // 3}))
    assert 70 <= sum(held) <= 110


@dataclass
class Split:
    is_held: np.ndarray
    words: str | None
    passes: int


def split(table, validation=0.1, *, parts=1, seed=0, task="classification", collation=None, **options):
    """What ingest holds out. Each row's weight is its number, as no key looks at weights."""
    backend, scans = ThreadBackend(cut(table.assign(number=np.arange(len(table))), parts)), []
    columns = ColumnOptions(sample_weight="number", **options)
    schema = backend.schema(None)
    if collation:
        schema = pa.schema(field.with_metadata({COLLATION: collation}) for field in schema)
    encoder = plan_encoder(schema, columns, Needs(task))
    presumed = HoldOut.presumed(encoder, schema, validation, seed, is_asked_for=False)
    found, _ = backend.ingest(Chunker(encoder=encoder, workers=parts, seed=seed, hold_out=presumed))
    hold_out, summary = choosing.settle(presumed, found, lambda rule: scans.append(rule) or backend.scan(rule))
    is_held = np.zeros(len(table), bool)
    for chunk in backend._chunks if hold_out else ():
        is_held[chunk.block.weights.astype(int)] = hold_out.holds(chunk.block, chunk.keys)
    is_summarized = ~is_held
    for chunk in backend._chunks if hold_out and not scans else ():  # The presumed range may have been cut down.
        is_summarized[chunk.block.weights.astype(int)] &= ~presumed.holds(chunk.block, chunk.keys)
    assert (summary.rows, summary.weight) == (is_summarized.sum(), np.flatnonzero(is_summarized).sum())
    return Split(is_held, hold_out and choosing.in_words(hold_out), 1 + len(scans))


def are_whole(groups, is_held):
    return pd.Series(is_held).groupby(np.asarray(groups), dropna=False).nunique().max() == 1


def plain(rows):
    random = np.random.default_rng(1)
    return pd.DataFrame({"x": random.normal(size=rows), "label": random.random(rows) < 0.3})


def customers(count, rows_of_each=8):
    table = plain(count * rows_of_each).rename(columns={"x": "spend"})
    own = plain(count).loc[np.arange(count).repeat(rows_of_each)].reset_index()
    return table.assign(x=own.x, label=own.label)


def hourly(rows):
    return plain(rows).assign(at=pd.Timestamp("1969-12-01") + pd.to_timedelta(np.arange(rows), "h"))


LARGE = 2 * MOST_BINS


@pytest.mark.parametrize(
    ("table", "validation", "words", "passes"),
    [
        (TABLE[:600], 0.2, "at random", 2),
        (plain(LARGE), 0.1, "at random", 1),
        (customers(500), 0.1, "whole groups of 'x', whose rows tend to share their label", 3),
        (customers(LARGE, 2), 0.1, "whole groups of 'x', whose rows tend to share their label", 2),
        (hourly(LARGE), 0.1, "stretches of 'at'", 2),
        (hourly(LARGE), st.ByTime("at", 0.25), "about 25% of the rows, the latest by 'at'", 2),
        (customers(LARGE, 2), st.ByGroup("x"), "whole groups of 'x'", 1),
    ],
)
def test_each_split_takes_few_passes_and_follows_neither_partitions_nor_order(table, validation, words, passes):
    whole = split(table, validation)
    assert words in whole.words and whole.passes == passes
    assert whole.is_held.mean() == pytest.approx(getattr(validation, "fraction", validation), abs=0.01)
    np.testing.assert_array_equal(split(table, validation, parts=7).is_held, whole.is_held)
    assert isinstance(validation, st.ByTime) == (split(table, validation, seed=1).is_held == whole.is_held).all()


@pytest.mark.parametrize("rows", [2000, LARGE])
@pytest.mark.parametrize("has_row_ids", [False, True])
def test_oversampled_copies_stay_on_one_side(rows, has_row_ids):
    table = plain(rows)
    table = pd.concat([table, *[table[table.label]] * 5], ignore_index=True)
    found = split(table.reset_index() if has_row_ids else table, parts=3)
    assert are_whole(table.x, found.is_held)
    assert found.is_held[table.label].mean() == pytest.approx(0.1, abs=0.02)


def test_a_row_that_makes_up_much_of_the_table_trains_under_every_seed():
    table = plain(LARGE + 20_000)
    table.loc[LARGE:] = [0.0, False]
    for seed in range(12):
        is_held = split(table, 0.3, seed=seed).is_held
        assert not is_held[LARGE:].any() and is_held[:LARGE].mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda x: [f"c{value}" for value in x], {}),
        (lambda x: [f"c{value}" for value in x], {"hash_features": ["x"]}),
        (lambda x: [[1.0, value] for value in x], {}),
        (lambda x: x, {"task": "regression"}),
    ],
)
def test_groups_are_found_in_each_kind_of_column(column, options):
    table = customers(400)
    found = split(table.assign(x=column(table.x), label=table.label * 1.0), parts=2, **options)
    assert "share their label" in found.words and are_whole(table.x, found.is_held)


@pytest.mark.parametrize("validation", [0.1, st.ByGroup("x")])
def test_a_group_takes_in_each_spelling_that_its_collation_allows(validation):
    table = customers(400)
    names = [f"{'cC'[row % 2]}{value}" for row, value in enumerate(table.x)]
    is_held = split(table.assign(x=names), validation, collation="UTF8_LCASE").is_held
    assert is_held.any() and are_whole(table.x, is_held)


def test_a_panels_customers_stay_whole_though_only_neighbouring_months_share_a_label():
    table = customers(800, 12).assign(label=customers(2400, 4).label)
    months = pd.to_datetime([f"2024-{1 + row % 12}-01" for row in range(len(table))])
    assert "whole groups of 'x'" in split(table.assign(month=months)).words
    assert "at random" in split(table).words


def test_a_column_that_only_predicts_the_label_makes_no_groups():
    table, random = plain(6000), np.random.default_rng(2)
    shop, gain = random.integers(300, size=6000), np.where(table.label & (table.x > 0.5), table.x.round(2), 0)
    assert "at random" in split(table.assign(shop=shop, label=random.random(6000) < 0.3 + shop / 750)).words
    assert "at random" in split(table.assign(gain=gain, kind=shop % 10 + 10 * table.label)).words


def test_the_events_own_time_is_cut_into_stretches_and_the_latest_trains():
    table = hourly(5000)
    born = table["at"].sample(frac=1, random_state=0).to_numpy() - np.timedelta64(9000, "D")
    closed = table["at"].where(table.label) + pd.Timedelta(days=400)
    found = split(pd.concat([pd.DataFrame({"born": born, "closed": closed}), table], axis=1))
    starts, ends = np.flatnonzero(np.diff(found.is_held)).reshape(-1, 2).T
    assert "'at'" in found.words and (ends - starts).tolist() == [100] * 5


def test_a_time_of_few_moments_is_held_out_by_whole_moments_or_not_at_all():
    months = pd.to_datetime([f"2024-{1 + row % 12}-01" for row in range(1200)])
    found = split(plain(1200).assign(month=months))
    assert found.is_held.sum() == 100 and are_whole(months, found.is_held)
    assert "at random" in split(plain(1200).assign(month=months.where(months.month == 1, months[1]))).words


@pytest.mark.parametrize("kind", [pa.int64(), pa.float64(), pa.date32(), pa.timestamp("s"), pa.timestamp("us", "UTC")])
def test_by_time_holds_out_the_latest_moments_and_trains_on_nulls(kind):
    days = pa.array([None if row < 10 else row // 4 - 30 for row in range(200)], pa.int32())
    days = days.cast(kind if kind == pa.date32() else pa.int64()).cast(kind)
    table = plain(200).assign(day=pd.arrays.ArrowExtensionArray(days))
    assert np.flatnonzero(split(table, st.ByTime("day"), features=["x"]).is_held).tolist() == list(range(180, 200))


@pytest.mark.parametrize("validation", [0.5, st.ByGroup("shop", 0.5), st.ByTime("shop", 0.5)])
@pytest.mark.parametrize("rows", [400, LARGE])
def test_every_class_reaches_training(validation, rows):
    table = plain(rows).assign(shop=np.arange(rows) // 4)
    table["label"] = np.where(table.index % (rows // 20) == 1, table.index + 1, table.label)
    found = split(table, validation, features=["x"])
    assert set(table.label[~found.is_held]) == set(table.label) and found.is_held.mean() > 0.35
    assert are_whole(table.shop, found.is_held) or not isinstance(validation, st.ByGroup)


def test_by_group_holds_out_one_of_very_few_groups_and_never_a_huge_one():
    shops = np.repeat(["a", "b", None, "c"], [700, 100, 100, 100])
    for seed in range(5):
        is_held = split(plain(1000).assign(shop=shops), st.ByGroup("shop", 0.01), seed=seed).is_held
        assert is_held.sum() == 100 and are_whole(shops, is_held)


@pytest.mark.parametrize("kinds", [4, 300])
def test_a_table_of_few_distinct_rows_trains_on_each_of_them(kinds):
    kind, noise = np.arange(12_000) % kinds, np.random.default_rng(0).random(12_000)
    table = pd.DataFrame({"kind": kind.astype(str), "label": noise < 0.2 + 0.6 * (kind % 2)})
    assert split(table).words is None
    is_held = split(table.assign(label=noise), task="regression").is_held
    assert is_held.mean() == pytest.approx(0.1, abs=0.01) and len(set(kind[~is_held])) == kinds


def test_a_fit_that_can_hold_out_nothing_says_so_and_learns():
    table = pd.DataFrame({"a": [0, 0, 1, 1] * 50, "b": [0, 1, 0, 1] * 50, "label": [0, 1, 1, 0] * 50})
    fitted = wrapper(num_workers=1).fit(st.TabularClassifier(), table, epochs=5)
    assert fitted.evaluate(table)["accuracy"] == 1 and fitted.config["validation"].startswith("none")
    with pytest.warns(UserWarning, match="validation rows are the training rows themselves"):
        asked = wrapper(callbacks=[st.EarlyStopping()]).fit(st.LogisticRegression(), table, validation=0.2, epochs=1)
    assert asked.history[0]["examples"] == asked.history[0]["val_examples"] == 200


def test_the_figure_for_customers_is_that_of_new_ones_and_the_fit_says_how_it_split(caplog, tmp_path):
    table = customers(300).assign(x=lambda table: table.x.astype(str))  # Only memory can tell the label.
    with caplog.at_level(logging.INFO, "sparktrain"):
        fitted = wrapper(batch_size=50, optimizer=st.Adam(learning_rate=0.1)).fit(
            st.LogisticRegression(), table, validation=0.2, epochs=3
        )
    assert fitted.evaluation["auc"] < 0.65 and fitted.history[-1]["loss"] < 0.3
    words = fitted.config["validation"]
    assert words == "about 20% of the rows, in whole groups of 'x', whose rows tend to share their label"
    assert words in caplog.text and "Validation rows: about 20%" in fitted.report(tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("validation", "error", "message"),
    [
        (lambda: st.ByGroup("shop", 1), ValueError, r"ByGroup's fraction must be a number in \(0, 1\)"),
        (lambda: st.ByTime(3), TypeError, "ByTime's column must be the name of a column"),
        (lambda: st.ByGroup("shops"), st.DataError, "ByGroup's column 'shops' is not in the frame"),
        (lambda: st.ByGroup("tags"), st.DataError, "Name a column with one value in each row"),
        (lambda: st.ByTime("shop"), st.DataError, "Cast it to a date"),
        (lambda: st.ByGroup("shop"), st.DataError, "'shop' has too few different values for ByGroup"),
        (lambda: st.ByTime("year"), st.DataError, "'year' has too few different values for ByTime"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(validation, error, message):
    table = plain(50).assign(shop="a", year=2024, tags=[["a"]] * 50)
    with pytest.raises(error, match=message):
        wrapper().fit(st.LogisticRegression(), table, features=["x"], validation=validation())


def test_a_checkpoint_knows_its_split_and_names_another_model_first(tmp_path):
    def fit(model, **arguments):
        return wrapper().fit(model, customers(30), epochs=1, checkpoint_dir=tmp_path, resume=True, **arguments)

    first = fit(st.LogisticRegression(), validation=st.ByGroup("x"))
    assert fit(st.LogisticRegression(), validation=st.ByGroup("x")).history == first.history
    with pytest.raises(ValueError, match="another fit: validation was 'ByGroup' and is 'ByTime'"):
        fit(st.LogisticRegression(), validation=st.ByTime("x"))
    with pytest.raises(ValueError, match=r"another fit: the model was 'LogisticRegression' and is 'TabularClassifier'"):
        fit(st.TabularClassifier())


@pytest.mark.parametrize("model", [st.LogisticRegression(), st.LinearRegression()])
def test_a_fit_resumes_on_other_partitions_in_another_order(tmp_path, model):
    arguments = {"validation": 0.1, "hash_features": ["word"], "epochs": 2, "checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(SystemError):
        wrapper(batch_size=100, checkpoint_every=1, callbacks=[Crash(2)]).fit(model, cut(TABLE, 2), **arguments)
    assert (tmp_path / "round-00000001").exists()
    assert len(wrapper(batch_size=100).fit(model, cut(TABLE, 5), **arguments).history) == 2


DENSE = [{"type": 1, "values": [float(each), -0.0]} for each in (0, 1, 2)]
VECTORS = pa.array([*DENSE, {"type": 0, "size": 2, "indices": [1], "values": [1.0]}], arrow.VECTOR)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([0.0, None, 1.5, 2.0], {}),
        (["None", None, "b", "c"], {}),
        (["Ab", None, "ab", ""], {"hash_features": ["x"]}),
        (["Ab c", "Ab", "ab", "d."], {"hash_features": ["x"]}),
        ([["a"], [], None, ["a", "b"]], {"hash_features": ["x"]}),
        ([date(2020, 1, 1) + timedelta(each) for each in range(4)], {}),
        (VECTORS, {}),
        ([[], [0], [0, 0], [3, 1]], {"features": {"ids": "x"}}),
    ],
)
def test_a_rows_hash_follows_its_values_and_neither_its_batch_nor_the_encoders_fit(values, options):
    def hashes(encoder, rows):
        return row_hashes.of_rows(row_hashes.stable_values(encoder, rows, encoder.read(rows)), len(rows))[0].tolist()

    batch = pa.record_batch({"x": values, "label": [1.0] * 4})
    columns = ColumnOptions(**{"features": None, "label": "label", **options})
    planned = plan_encoder(batch.schema, columns, Needs("regression", kinds=["numbers", "tensor"]))
    whole = hashes(planned, batch)
    assert len(set(whole)) == 4
    for encoder in (planned, planned.fit(planned.summarize(planned.read(batch)))):
        assert [hashes(encoder, batch[row : row + 1])[0] for row in range(4)] == whole


@pytest.fixture
def needing_few_rows(monkeypatch):
    monkeypatch.setattr(choosing, "_ENOUGH_ROWS", 1000)
    monkeypatch.setattr(choosing, "_ENOUGH_ROWS_OF_OTHER_CLASSES", 50)


@pytest.mark.parametrize(("positives", "share"), [(50_000, 0.01), (1000, 0.05), (100, 0.1)])
def test_a_recipes_hold_out_is_cut_to_the_rows_that_it_needs_in_one_pass(needing_few_rows, positives, share):
    table = pd.DataFrame({"x": RANDOM.normal(size=100_000), "label": np.arange(100_000) < positives})
    found = split(table, parts=3)
    assert found.is_held.mean() == pytest.approx(share, rel=0.1)
    assert found.passes == 1 and found.words.startswith(f"about {100 * share:g}% of the rows, at random")


def test_a_cut_hold_out_still_has_several_stretches_of_time(needing_few_rows):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(100_000), "min")
    found = split(pd.DataFrame({"at": times, "label": RANDOM.integers(2, size=100_000)}))
    assert found.is_held.mean() == pytest.approx(0.02, rel=0.1)
    assert np.count_nonzero(np.diff(found.is_held, prepend=False)) == 2 * 5


@pytest.mark.parametrize(("validation", "share"), [(None, 0.02), (0.1, 0.1)])
def test_a_fit_trains_on_the_rows_that_a_cut_frees_but_keeps_the_users_fraction(needing_few_rows, validation, share):
    table = pd.DataFrame({"x": (x := RANDOM.normal(size=50_000)), "label": x > 0})
    model = st.TabularClassifier(hidden_layer_sizes=[4], ensemble_size=1)
    fitted = wrapper(batch_size=1000).fit(model, table, epochs=1, validation=validation)
    held = sum(fitted.class_balance["validation"]["counts"])
    assert held == pytest.approx(share * len(table), rel=0.1)
    assert fitted.history[0]["examples"] == len(table) - held


def test_a_value_has_one_digest_in_each_type_and_batch():
    numbers = [pa.array([3, None, -1, 0]), pa.array([3.0, None, -1.0, -0.0]), pa.array([3, None, -1, 0], pa.int8())]
    strings = [pa.array(["b", None, "", "ab"]), pa.array(["a", "b", None, "", "ab"], pa.large_string())[1:]]
    for same in (numbers, [*strings, strings[0].dictionary_encode("encode")]):
        assert len({tuple(digests_of(values)) for values in same}) == 1
        assert len(set(digests_of(same[0]))) == 4
    assert len(set(digests_of(pa.array([0.5, 0.25, 1e300, 2e300, np.inf, -np.inf])))) == 6
