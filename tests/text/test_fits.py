"""Models on free text."""

import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from graphs import assert_scores_alike, run, session_of
from safetensors.numpy import load_file
from support import brief_master, wrapper
from texts import TITLES, reviews

import sparktrain as st
from sparktrain.data.encoding.planning import plan_encoder
from sparktrain.data.encoding.schema import ColumnOptions, Needs
from sparktrain.data.sql_types.collations import COLLATION
from sparktrain.data.text import sample

MODELS = [st.LogisticRegression(), st.MLPClassifier(), st.TabularClassifier()]
STILL = {"optimizer": st.SGD(learning_rate=1e-12), "row_learning_rate": 1e-12}
NEGATIONS = ("not good never bad", "not bad never good")  # Only the pairs of words differ.


def fit(model, rows, epochs="auto", trainer=None, **options):
    return wrapper(num_workers=1, batch_size=32, seed=0, **trainer or {}).fit(model, rows, epochs=epochs, **options)


def kinds(fitted):
    return [column["kind"] for column in fitted.describe_columns()]


@pytest.mark.parametrize("model", MODELS)
def test_pairs_of_words_count_in_a_table_a_row_a_saved_model_and_a_graph(model, tmp_path):
    fitted, new = fit(model, reviews(1500, NEGATIONS)), reviews(100, NEGATIONS, seed=1)
    assert fitted.evaluate(new)["accuracy"] > 0.95
    new.loc[:2, "review"] = [None, "", "完全に unknown"]
    fitted.save(tmp_path / "model")
    loaded = st.load(tmp_path / "model")
    alone = [loaded.predict_proba({"review": text})[0] for text in new.review[:8]]
    np.testing.assert_allclose(alone, fitted.predict_proba(new[:8]), atol=1e-5)
    with pytest.raises(ValueError, match=r"'review' is text.*preprocessed=True"):
        fitted.to_onnx(tmp_path / "refused.onnx")
    assert_scores_alike(fitted, new, run(session_of(fitted, tmp_path, preprocessed=True), fitted.onnx_inputs(new)))


@pytest.mark.parametrize("model", MODELS)
def test_a_phrase_keeps_its_category_and_its_misspellings_count_by_their_pieces(model):
    rows = pd.DataFrame({"title": TITLES * 10}).assign(label=lambda rows: rows.title.str.contains("Technician"))
    fitted = fit(model, rows)
    assert {"title=Chief Fire Officer", "title has 'chief'", "title has the piece 'tech'"} <= {*fitted.feature_names}
    misspelled = rows.assign(title=rows.title.str.replace("Technician", "Technicain").str.replace("Officer", "Oficer"))
    assert fitted.evaluate(misspelled)["auc"] > 0.99
    assert kinds(fit(model, rows, 1, categorical=["title"])) == ["category"]
    assert kinds(fit(model, rows, 1, hash_features=True)) == ["hashed"]


def test_the_limits_on_categories_hold_for_ids_and_not_for_text():
    rows = reviews(10_500)
    rows.loc[0, "review"] *= 500
    assert kinds(fit(st.LogisticRegression(), rows, 1)) == ["text"]
    rows = pd.DataFrame({"mail": [f"person{at // 2}@example.org" for at in range(21_000)], "label": [0, 1] * 10_500})
    with pytest.raises(st.DataError, match="more than 10,000 different values"):
        fit(st.LogisticRegression(), rows, 1)


def test_much_prose_is_learned_from_a_sample(monkeypatch):
    monkeypatch.setattr(sample, "_BYTES_OF_PHRASES", 20_000)
    monkeypatch.setattr(sample, "_ROWS_OF_PROSE", 100)
    phrases = "it was in all just awful to wear", "it was in all just lovely to wear"
    fitted = fit(st.TabularClassifier(), reviews(2000, phrases))
    assert fitted.evaluate(reviews(100, phrases, seed=1))["accuracy"] > 0.95


def test_strings_that_are_equal_in_their_collation_have_the_same_tokens():
    schema = pa.schema([pa.field("title", pa.string(), metadata={COLLATION: "UTF8_LCASE"}), ("label", pa.int64())])
    planned = plan_encoder(schema, ColumnOptions(), Needs("classification"))
    rows = pa.record_batch([TITLES * 2, [0, 1] * len(TITLES)], schema=schema)
    (column,) = planned.fit(planned.summarize(planned.read(rows))).features
    first, second = (column.read_one(title).bag.keys.tolist() for title in (TITLES[0], TITLES[0].upper()))
    assert first == second and column.names().index("title=junior fire officer") in first


def without_floats(file):
    """Megabytes of weights hold any three bytes by chance."""
    if file.suffix != ".safetensors":
        return [file.read_bytes()]
    tensors = load_file(file)
    return [*map(str.encode, tensors), *(own.tobytes() for own in tensors.values() if own.dtype.kind != "f")]


@pytest.mark.parametrize("hashed", [None, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_word_of_one_row_leaves_no_trace(model, hashed, tmp_path):
    rows = reviews(200)
    rows.loc[0, "review"] += " zyxwv zyxwv"
    fitted = fit(model, rows, 2, validation=0, hash_features=hashed, checkpoint_dir=tmp_path / "checkpoints")
    fitted.save(tmp_path / "model")
    assert not any(b"zyx" in part for file in tmp_path.rglob("*") if file.is_file() for part in without_floats(file))
    assert f"review#{zlib.crc32(b'zyxwv') % 2**20}" not in fitted.feature_names
    lone, unseen = fitted.predict_proba({"review": ["so awful zyxwv", "so awful qjkqj"]})
    assert lone.tolist() == unseen.tolist()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("first", "hashed"),
    [
        (reviews(300), None),
        (reviews(300), True),
        (pd.DataFrame({"review": ["bad", "good", None, "good"] * 50, "label": [0, 1] * 100}), None),
        (pd.DataFrame({"review": pd.Series([None] * 200, dtype="string"), "label": [0, 1] * 100}), None),
    ],
    ids=["text", "hashed", "categories", "nulls"],
)
def test_a_warm_start_learns_new_words_without_a_jump(model, first, hashed):
    earlier = fit(model, first, 3, {"optimizer": st.Adam(learning_rate=0.003)}, hash_features=hashed)
    later, new = (reviews(count, ("dreadful", "superb"), seed) for count, seed in ((1000, 1), (100, 2)))
    still, both = fit(earlier, later, 1, STILL), pd.concat([first, new])
    assert len(still.feature_names) > len(earlier.feature_names)
    np.testing.assert_allclose(still.predict_proba(both), earlier.predict_proba(both), atol=1e-5)
    assert fit(earlier, later, 10).evaluate(new)["accuracy"] > 0.95 > earlier.evaluate(new)["accuracy"]


def test_a_warm_start_keeps_a_categorical_column_whole():
    earlier = fit(st.LogisticRegression(), pd.concat([reviews(10)] * 2), 1, categorical=["review"])
    assert kinds(fit(earlier, reviews(200, seed=1), 1)) == ["category"]


def test_spark_finds_the_tokens_that_threads_do_on_any_partitions(spark):
    rows = pd.concat([pd.DataFrame({"review": ["Fine", None] * 100, "label": [0, 1] * 100}), reviews(400)])
    frame = spark.createDataFrame(rows.astype(object).where(rows.notna(), None), "review string, label long")
    fitted = brief_master().fit(st.LogisticRegression(), frame.repartitionByRange(4, "review"), epochs=3)
    assert fitted.feature_names == fit(st.LogisticRegression(), rows, 1).feature_names
    scored = fitted.transform(frame).toPandas()
    assert scored.prediction.tolist() == fitted.predict(scored[["review"]]).tolist()
    assert (scored.prediction == scored.label).mean() > 0.9
