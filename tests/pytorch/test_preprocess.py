import hashlib
import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import Crash, brief_master, wrapper
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel

TEXTS = pd.DataFrame({"text": ["a" * (1 + at % 9) + "bz"[at % 2] for at in range(600)], "label": [0, 1] * 300})


def letters(columns):
    return {"ids": [[ord(each) - 96 for each in text] for text in columns["text"]]}


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(27, 4), nn.Linear(4, 2)

    def forward(self, ids, ids_mask):
        return self.head((self.words(ids) * ids_mask[..., None]).sum(1))


def png(shade):
    Image.fromarray(np.full((3, 4), shade, np.uint8)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def decoded(columns):
    return np.stack([np.asarray(Image.open(io.BytesIO(each))).ravel() / 255 for each in columns["content"]])


def jittered(columns, random):
    pixels = decoded(columns)
    return pixels if random is None else pixels + random.normal(0, 0.1, pixels.shape) + torch.randn(1).item() / 10


IMAGES = pd.DataFrame({"content": [png(4 * at) for at in range(60)], "label": np.arange(60) >= 30})


def test_it_trains_as_on_arrays_made_by_hand_and_runs_once_for_each_row():
    seen = []

    def counted(columns):
        seen.append(len(columns["text"]))
        return letters(columns)

    trainer = wrapper(num_workers=1, repartition=False)
    fitted = trainer.fit(TorchModel(Bag, preprocess=counted), TEXTS, epochs=3)
    assert len(TEXTS) <= sum(seen) < len(TEXTS) + 10
    tokens = TEXTS.assign(ids=letters(TEXTS)["ids"])
    by_hand = trainer.fit(TorchModel(Bag), tokens, features={"ids": "ids"}, epochs=3)
    np.testing.assert_array_equal(fitted.flat_parameters, by_hand.flat_parameters)
    np.testing.assert_array_equal(fitted.predict_proba(TEXTS), by_hand.predict_proba(tokens))
    assert fitted.predict({"text": "a" * 30 + "z"}).shape == (1,)
    assert fitted.predict(["ab", "az"]).tolist() == [0, 1]
    assert fitted.feature_importance(TEXTS)["text"] > 0.1


def test_tokens_that_are_padded_for_each_call_may_have_any_length_later():
    def padded(columns):
        ids = letters(columns)["ids"]
        return {"ids": nn.utils.rnn.pad_sequence([torch.tensor(each) for each in ids], batch_first=True)}

    validation = pd.DataFrame({"text": ["a" * (at // 20) + "b" for at in range(600)], "label": 0})
    fitted = wrapper().fit(TorchModel(Bag, preprocess=padded), TEXTS, validation=validation, epochs=1)
    assert fitted.evaluation["examples"] == 600
    assert fitted.encode({"text": "abc"}).features["ids"].tolist() == [[1, 2, 3]]


def test_it_is_saved_under_the_modules_rule_of_trust(tmp_path):
    fitted = wrapper().fit(TorchModel(Bag, preprocess=letters), TEXTS, validation=0.2, epochs=1)
    fitted.save(tmp_path)
    for options in ({"trust": True}, {"module": TorchModel(Bag, preprocess=letters)}):
        loaded = st.load(tmp_path, **options)
        np.testing.assert_array_equal(loaded.predict_proba(TEXTS), fitted.predict_proba(TEXTS))
    assert wrapper().fit(loaded, TEXTS, epochs=1).evaluate(TEXTS)["loss"] < fitted.evaluate(TEXTS)["loss"]
    with pytest.raises(ValueError, match=r"trained with a preprocess function.*preprocess=\.\.\.\) or trust=True"):
        st.load(tmp_path, module=Bag)


class Watch(st.TrainingHook):
    def pre_update(self, minibatch, model):
        WATCHED.append(minibatch.features["features"].copy())


WATCHED = []


def test_augmenting_differs_in_each_epoch_follows_the_seed_and_resumes(tmp_path):
    def fit(*, resume=False, folder=None, **options):
        model = TorchModel(lambda: nn.Linear(12, 2), preprocess=jittered)
        trainer = wrapper(averaging_frequency=2, checkpoint_every=1, **options)
        return trainer.fit(model, IMAGES, epochs=2, validation=0.2, checkpoint_dir=folder, resume=resume)

    WATCHED.clear()
    fitted = fit(hooks=[Watch()])
    rows = np.concatenate(WATCHED)
    assert rows.shape == (96, 12) and len(np.unique(rows.round(5), axis=0)) == 96
    np.testing.assert_allclose(fitted.encode(IMAGES).features["features"], decoded(IMAGES), rtol=1e-6)
    with pytest.raises(SystemError):
        fit(callbacks=[Crash(3)], folder=tmp_path)
    np.testing.assert_array_equal(fit(folder=tmp_path, resume=True).flat_parameters, fitted.flat_parameters)


def test_numbers_and_arrays_come_in_numpy_also_when_augmenting():
    def joined(columns, random):
        assert columns["grid"].shape[1:] == (2, 2) and columns["size"].dtype == float
        return np.c_[
            columns["grid"].reshape(-1, 4), np.nan_to_num(columns["size"]), [len(each) for each in columns["bag"]]
        ]

    rows = [
        {"grid": [[1, 2], [3, at]], "size": [0.5, None][at % 2], "bag": [1] * (at % 3), "label": at % 2}
        for at in range(20)
    ]
    fitted = wrapper().fit(TorchModel(nn.Linear(6, 2), preprocess=joined), pd.DataFrame(rows), epochs=1)
    assert fitted.encode(rows[2]).features["features"].tolist() == [[1, 2, 3, 2, 0.5, 2]]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda columns: decoded(columns)[:1], {}, "gave 'features' 1 rows for 2"),
        (lambda columns: decoded(columns) + np.random.rand(), {}, "other arrays each time.*parameter named random"),
        (lambda columns: {"x": ["a"] * len(columns["content"])}, {}, "gave 'x' as <U1, but a module takes numbers"),
        (lambda columns: decoded(columns) * np.nan, {}, "a NaN"),
        (lambda columns: None, {}, "returned None"),
        (lambda columns: columns["image"], {}, r"KeyError: 'image'. So did all 2 rows.*\['content'\]"),
        (decoded, {"normalize": "standard"}, "normalize does not apply with preprocess"),
        (decoded, {"features": {"x": "content"}}, "must say which columns preprocess gets"),
    ],
)
def test_a_faulty_function_is_refused_before_the_first_round(function, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wrapper().fit(TorchModel(nn.Linear(12, 2), preprocess=function), IMAGES, **options)


def test_files_from_spark_are_trained_and_scored_and_a_damaged_one_is_named(spark, tmp_path):
    for at, content in enumerate(IMAGES["content"][::3]):
        (tmp_path / f"{at:02}.png").write_bytes(content)

    def read():
        return spark.read.format("binaryFile").load(str(tmp_path)).selectExpr("*", "path rlike '1..png' label")

    model = TorchModel(nn.Linear(12, 2), preprocess=jittered)
    fitted = brief_master().fit(model, read(), features="content", epochs=1)
    scored = fitted.transform(read().select("content")).collect()
    expected = fitted.predict_proba([bytes(row.content) for row in scored])
    np.testing.assert_allclose([row.probability for row in scored], expected, atol=1e-6)

    (tmp_path / "broken.png").write_bytes(b"not a picture")
    with pytest.raises(st.DataError, match=r"failed on the row with path='file:.*/broken.png'.*UnidentifiedImageError"):
        brief_master().fit(model, read(), features="content", epochs=1)
    with pytest.raises(st.DataError, match=f"md5.content.='{hashlib.md5(b'not a picture').hexdigest()}'"):
        fitted.predict([png(1), b"not a picture"])


def test_a_null_takes_no_digit_from_another_rows_id():
    def last_digit(columns):
        return [0.0 if pd.isna(each) else float(int(each) % 10) for each in columns["id"]]

    rows = pd.DataFrame({"id": pd.array([2**60 + 1, 2**60 + 2, None] * 4, "Int64"), "label": [0, 1] * 6})
    module = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 2))
    fitted = wrapper().fit(TorchModel(module, preprocess=last_digit), rows, epochs=1)
    assert fitted.encode(rows[:3]).features["features"].tolist() == [7, 8, 0]
