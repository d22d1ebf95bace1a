"""The rules of the maths, on real Spark, against references written here."""

from collections import Counter

import numpy as np
import pytest
import torch
from pyspark.ml.linalg import SparseVector, Vectors
from support import blobs, brief_master, frame_of, master, partitioned

import sparktrain as st

RAW = {"features": "features", "normalize": "none"}


def with_intercept(x):
    return np.hstack([x, np.ones((len(x), 1))])


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([90], {"num_workers": 1}),
        ([80, 0, 9, 1], {"repartition": False, "num_workers": "auto"}),
        ([1, 89], {"num_workers": 7, "aggregation_depth": 3}),
    ],
)
def test_one_full_batch_step_equals_the_one_machine_step(spark, sizes, options):
    x, y = blobs(90)
    weights = np.geomspace(0.01, 100, 90) * (np.arange(90) % 7 > 0)
    fitted = master(batch_size=90, optimizer=st.SGD(learning_rate=0.5), **options).fit(
        st.LogisticRegression(), frame_of(spark, x, y, weights, sizes), sample_weight="w", epochs=2, **RAW
    )
    expected = np.zeros(5)
    for record in fitted.history:
        p = 1 / (1 + np.exp(-with_intercept(x) @ expected))
        assert record["loss"] == pytest.approx(np.average(-np.log(np.where(y, p, 1 - p)), weights=weights), rel=1e-5)
        expected -= 0.5 * with_intercept(x).T @ (weights * (p - y)) / weights.sum()
    np.testing.assert_allclose(fitted.flat_parameters, expected, atol=1e-6)


@pytest.mark.parametrize("keeps_state", [True, False])
def test_one_worker_equals_a_pytorch_loop_across_rounds(spark, keeps_state):
    x, y = blobs(60, classes=3)
    fitted = master(
        num_workers=1,
        batch_size=10,
        averaging_frequency=4,
        shuffle_limit=0,
        average_optimizer_state=keeps_state,
        optimizer=st.Adam(learning_rate=st.LinearDecay(0.1)),
    ).fit(st.LogisticRegression(), frame_of(spark, x, y), epochs=2, **RAW)

    parameters = torch.zeros(5, 3, requires_grad=True)
    for step in range(12):
        if step == 0 or (step % 6 in (0, 4) and not keeps_state):
            adam = torch.optim.Adam([parameters])
        adam.param_groups[0]["lr"] = 0.1 * (1 - step / 12)
        rows = slice(step % 6 * 10, step % 6 * 10 + 10)
        adam.zero_grad()
        outputs = torch.tensor(with_intercept(x[rows])).float() @ parameters
        torch.nn.functional.cross_entropy(outputs, torch.tensor(y[rows])).backward()
        adam.step()
    assert [each["steps"] for each in fitted.rounds] == [4, 2, 4, 2]
    np.testing.assert_allclose(fitted.flat_parameters, parameters.detach().ravel(), atol=2e-5)


def test_the_outer_optimizer_keeps_its_momentum_across_rounds(spark):
    x, _ = blobs(40)
    y = x @ [1.0, -2, 0, 0.5]
    outer = st.SGD(learning_rate=0.7, momentum=0.9, nesterov=True)
    fitted = master(batch_size=40, optimizer=st.SGD(learning_rate=0.02), outer_optimizer=outer).fit(
        st.LinearRegression(), frame_of(spark, x, y), epochs=3, **RAW
    )
    expected, velocity = np.zeros(5), 0
    for _ in range(3):
        change = 0.02 * 2 * with_intercept(x).T @ (with_intercept(x) @ expected - y) / 40
        velocity = 0.9 * velocity + change
        expected -= 0.7 * (change + 0.9 * velocity)
    np.testing.assert_allclose(fitted.flat_parameters, expected, atol=1e-5)


class Trace(st.TrainingHook, st.TrainingListener):
    """Reports each worker's rows (by their first feature) and parameters for each round."""

    def __init__(self):
        self.batches = []

    def pre_update(self, minibatch, model):
        self.batches.append(minibatch.features[:, 0].tolist())

    def on_round_end(self, context):
        data = {"epoch": context.epoch, "round": context.round, "batches": self.batches}
        context.router.put_update(context.record("trace", {**data, "parameters": context.model.flat_parameters.copy()}))


def test_unequal_partitions_use_each_row_once_and_average_by_rows(spark):
    x, y = blobs(10_101)
    x[:, 0] = np.arange(10_101) / 2**14
    trace, means = Trace(), []

    class Means(st.TrainingListener):
        def on_result(self, result):
            means.append(result.parameters)

    fitted = master(
        num_workers=3,
        repartition=False,
        batch_size=64,
        averaging_frequency=20,
        hooks=[trace],
        listeners=[trace, Means()],
    ).fit(st.LogisticRegression(), frame_of(spark, x, y, sizes=[10_000, 100, 1]), epochs=2, **RAW)

    records = [each.data for each in fitted.records.updates]
    assert [each["examples"] for each in fitted.history] == [10_101, 10_101]
    orders = [
        [row for r in records if r["epoch"] == epoch for batch in r["batches"] for row in batch] for epoch in (1, 2)
    ]
    assert Counter(orders[0]) == Counter(orders[1]) == Counter(x[:, 0].tolist())
    assert orders[0] != orders[1]
    sizes = {(each.worker_id, len(batch)) for each in fitted.records.updates for batch in each.data["batches"]}
    assert sizes == {(0, 188), (0, 189), (1, 1), (1, 2), (2, 1)}  # 53 steps, in proportion to the shards.
    assert len(means) == 6
    for number, mean in enumerate(means, start=1):
        parts = [each for each in records if each["round"] == number]
        rows = [sum(map(len, each["batches"])) for each in parts]
        np.testing.assert_allclose(mean, np.average([each["parameters"] for each in parts], axis=0, weights=rows))
    np.testing.assert_allclose(fitted.flat_parameters, means[-1], rtol=1e-6)


def test_train_ratio_uses_a_new_part_of_the_rows_in_each_epoch(spark):
    x, y = blobs(200)
    trace = Trace()
    fitted = master(train_ratio=0.3, averaging_frequency=99, hooks=[trace], listeners=[trace]).fit(
        st.LinearSVC(), frame_of(spark, x, y), epochs=2, **RAW
    )
    records = [each.data for each in fitted.records.updates]
    first, second = (
        {row for r in records if r["epoch"] == n for batch in r["batches"] for row in batch} for n in (1, 2)
    )
    assert len(first) == len(second) == fitted.history[0]["examples"] == 60
    assert first != second


@pytest.mark.parametrize("repartition", [True, False])
def test_five_rows_in_sixteen_partitions_train_and_no_rows_are_refused(spark, repartition):
    table = spark.range(0, 160, 1, 16).selectExpr("id", "array(id / 100, 1.0) AS features", "id % 2 AS label")
    five, trainer = table.where("id IN (0, 1, 52, 103, 159)"), master(num_workers=8, repartition=repartition)
    with pytest.warns(UserWarning, match="validation rows have none of the classes 0"):
        fitted = trainer.fit(st.LogisticRegression(), five, validation=table.where("id = 7"), epochs=2, **RAW)
    assert [(each["examples"], np.isfinite(each["val_loss"])) for each in fitted.history] == [(5, True)] * 2

    sparse, packed = (
        master(num_workers=8, repartition=repartition, optimizer=st.SGD(learning_rate=0.1)).fit(
            st.LogisticRegression(), frame, epochs=1, **RAW
        )
        for frame in (five, five.coalesce(1))
    )
    np.testing.assert_allclose(sparse.flat_parameters, packed.flat_parameters, atol=1e-7)
    assert np.isfinite(fitted.flat_parameters).all()
    for empty in (table.where("id % 200 > 180"), table.limit(0)):
        with pytest.raises(st.DataError, match="empty"):
            trainer.fit(st.LogisticRegression(), empty, **RAW)


@pytest.mark.parametrize("width", [6, 400])
def test_mixed_sparse_and_dense_vectors_equal_a_dense_copy(spark, width):
    random = np.random.default_rng(0)
    x = random.normal(size=(120, width)) * (random.random((120, width)) < 3 / width)
    x[:, -1] = x[80:] = x[5] = 0  # No row uses the last index, and the last partition has only zeros.

    def stored(index):
        filled = np.flatnonzero(x[index])
        return SparseVector(width, filled, x[index, filled]) if index % 3 or index >= 80 else Vectors.dense(x[index])

    mixed, dense = (
        partitioned(spark, [(vector(i), i % 2) for i in range(120)], ["features", "label"], [40, 40, 40])
        for vector in (stored, lambda index: Vectors.dense(x[index]))
    )
    one, other = (
        brief_master().fit(st.MLPClassifier(hidden_layer_sizes=[4]), each, epochs=1) for each in (mixed, dense)
    )
    assert one.named_parameters["weights_0"].shape == (width, 4)
    np.testing.assert_allclose(one.flat_parameters, other.flat_parameters, atol=1e-5)
    scored = [row.probability for row in one.transform(mixed).collect()]
    np.testing.assert_allclose(scored, other.predict_proba(x), atol=1e-5)


def test_a_seed_reproduces_the_model_and_another_changes_it(spark):
    frame = frame_of(spark, *blobs(200))
    same, again, other = (
        master(num_workers=3, averaging_frequency=5, seed=seed).fit(st.MLPClassifier(), frame, epochs=1)
        for seed in (5, 5, 6)
    )
    np.testing.assert_array_equal(same.flat_parameters, again.flat_parameters)
    assert same.history == again.history
    assert np.abs(same.flat_parameters - other.flat_parameters).max() > 0.01


def test_standard_normalization_uses_the_training_rows_alone(spark):
    x, y = blobs(100)
    x = x * np.float32([1000, 1, 0.001, 0])
    trainer = master(averaging_frequency=99, optimizer=st.SGD(learning_rate=0.1))
    scaled = (x - x.mean(axis=0)) / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    validation = frame_of(spark, x + 500, y)
    ours = trainer.fit(
        st.LogisticRegression(), frame_of(spark, x, y), validation=validation, epochs=1, normalize="standard"
    )
    theirs = trainer.fit(st.LogisticRegression(), frame_of(spark, scaled, y), epochs=1, normalize="none")
    np.testing.assert_allclose(ours.flat_parameters, theirs.flat_parameters, atol=1e-5)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(scaled), atol=1e-5)
