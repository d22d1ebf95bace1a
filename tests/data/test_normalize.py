import pickle

import numpy as np
import pytest
from PIL import Image
from scipy import sparse, special

import sparktrain as st
from sparktrain.data.normalize import NORMALIZERS
from sparktrain.data.statistics import Moments
from sparktrain.serialization import deserialize, serialize

X = np.array([[1.0, 5, -2], [3, 5, 0], [8, 5, 0], [5, 5, 5]])
MEAN, LOW, HIGH = X.mean(axis=0), X.min(axis=0), X.max(axis=0)
PARAMETERS = {
    "internal_mean": {"scale": 0.5},
    "external_mean": {"mean_source": [1, 2, 3], "scale": 2},
    "linear": {"interval": (0, 4)},
    "range_linear": {"interval": (2, 7)},
}
EXPECTED = {
    "none": X,
    "standard": (X - MEAN) / [X[:, 0].std(), 1, X[:, 2].std()],
    "auto": (X - MEAN) / [X[:, 0].std(), 1, X[:, 2].std() * 2**0.5],
    "mean_disp": (X - MEAN) / [7, 1, 7],
    "pointwise": (2 * (X - LOW) / [7, 1, 7] - 1) * [1, 0, 1],
    "internal_mean": (X - MEAN) * 0.5,
    "external_mean": (X - [1, 2, 3]) * 2,
    "linear": [[12 / 7, 4, 0], [2.4, 4, 0], [4, 2.5, 0], [2, 2, 2]],
    "range_linear": 2 + 5 * (X + 2) / 10,
    "exp": special.softmax(X, axis=1),
}


def analyzed(name, *chunks):
    normalizer = st.Normalizer.named(name, **PARAMETERS.get(name, {}))
    for chunk in chunks:
        normalizer.analyze(chunk)
    return normalizer


@pytest.mark.parametrize("name", NORMALIZERS)
def test_follows_its_formula_whether_chunked_merged_or_saved(name):
    merged, tensors = analyzed(name, X[:1]).merge(analyzed(name)).merge(analyzed(name, X[1:])), {}
    saved = deserialize(serialize(merged, tensors), tensors)
    for normalizer in (analyzed(name, X), analyzed(name, X[:3], X[:0], X[3:]), merged, saved):
        np.testing.assert_allclose(normalizer.normalize(X), EXPECTED[name], atol=1e-12)


@pytest.mark.parametrize("name", NORMALIZERS)
def test_round_trip_property(name):
    for seed in range(40):
        random = np.random.default_rng(seed)
        x = random.normal(random.normal(0, 20), 10 ** random.uniform(-3, 1, 3), (random.integers(1, 30), 3))
        if seed % 3 == 0:
            x[:, seed % 2] = 4.2  # A constant feature.
        if seed % 5 == 0:
            x[0] = -1  # A constant row.
        original, normalizer = x.copy(), analyzed(name, x[: len(x) // 2 + 1])
        back = normalizer.denormalize(normalizer.normalize(x), normalizer.row_statistics(x))
        np.testing.assert_allclose(back, original, rtol=1e-9, atol=1e-9)
        np.testing.assert_array_equal(x, original)


def test_later_chunks_update_a_normalizer_that_was_already_used():
    normalizer = analyzed("standard", X[:2])
    normalizer.normalize(X)
    normalizer.analyze(X[2:])
    np.testing.assert_allclose(normalizer.normalize(X), EXPECTED["standard"])


def test_statistics_stay_exact_far_from_zero():
    x = 1e12 + np.arange(1000.0)[:, None] / 8
    np.testing.assert_allclose(analyzed("standard", *np.split(x, 10)).normalize(x).std(), 1)


def test_sparse_and_dense_rows_have_the_same_moments():
    for name, value in vars(Moments.of(sparse.csr_array(X))).items():
        np.testing.assert_allclose(value, getattr(Moments.of(X), name))


def test_an_external_mean_comes_from_numpy_or_image_files_but_never_a_pickle(tmp_path):
    mean = np.uint8([[1, 2, 3]])
    np.save(tmp_path / "mean.npy", mean)
    Image.fromarray(mean).save(tmp_path / "mean.png")
    (tmp_path / "mean.pickle").write_bytes(pickle.dumps(mean))
    for name in ("mean.npy", "mean.png"):
        normalizer = st.Normalizer.named("external_mean", mean_source=tmp_path / name)
        np.testing.assert_array_equal(normalizer.normalize(X), X - mean)
    with pytest.raises(ValueError, match="could run code"):
        st.Normalizer.named("external_mean", mean_source=tmp_path / "mean.pickle")


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: analyzed("standard").normalize(X), "Call analyze"),
        (lambda: analyzed("standard", X).normalize(X[:, :1]), "have 1 values.*had 3"),
        (lambda: analyzed("exp").denormalize(X), "row_statistics"),
        (lambda: st.Normalizer.named("linear", scale=2), "no parameter 'scale'"),
        (lambda: st.Normalizer.named("linear", interval=(1, 1)), "interval"),
        (lambda: st.Normalizer.named("external_mean"), "mean_source"),
    ],
)
def test_misuse_is_named(use, words):
    with pytest.raises(ValueError, match=words):
        use()
