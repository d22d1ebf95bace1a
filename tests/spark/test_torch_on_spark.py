import numpy as np
import pytest
import torch
from support import blobs, frame_of, master, partitioned
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel


def normed_with_dropout():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


@pytest.mark.parametrize("repartition", [True, False])
@pytest.mark.parametrize("model", [st.MLPClassifier(), TorchModel(normed_with_dropout)])
def test_threads_and_spark_give_the_same_model(spark, model, repartition):
    x, y = blobs(150, classes=3)
    options = {"num_workers": 2, "repartition": repartition, "batch_size": 10, "averaging_frequency": 4, "seed": 3}
    on_spark = master(**options).fit(model, frame_of(spark, x, y, sizes=[100, 50]), validation=0.2, epochs=2)
    tables = [(x[:100], y[:100]), (x[100:], y[100:])]
    on_threads = st.ParallelWrapper(progress=False, **options).fit(model, tables, validation=0.2, epochs=2)
    np.testing.assert_allclose(on_spark.flat_parameters, on_threads.flat_parameters, atol=1e-5)
    np.testing.assert_allclose(on_spark.state.buffers, on_threads.state.buffers, atol=1e-5)
    assert on_spark.history[-1] == pytest.approx(on_threads.history[-1], abs=1e-4)


class TwoByTwo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.kind, self.size = nn.Embedding(4, 4), nn.Linear(4, 2), nn.Conv2d(1, 1, 2)

    def forward(self, ids, image, ids_mask):
        assert (ids.dtype, torch.get_num_threads() == 1 or not self.training) == (torch.int64, True)
        return self.kind((self.embed(ids) * ids_mask[..., None]).sum(1)), self.size(image).flatten()


def test_named_inputs_and_outputs_go_through_fit_transform_and_evaluate(spark):
    random, rows = np.random.default_rng(0), []
    for index in range(100):
        image = random.normal(size=(1, 2, 2))
        rows.append(
            ([1 + index % 2] + [3] * (index % 5), image.tolist(), ["even", "odd"][index % 2], float(image.sum()))
        )
    frame = partitioned(spark, rows, ["token ids", "pixels", "parity", "sum"])
    model = TorchModel(TwoByTwo(), loss={"kind": nn.CrossEntropyLoss(), "size": nn.MSELoss()})
    fitted = master(optimizer=st.Adam(learning_rate=st.LinearDecay(0.2)), batch_size=2, averaging_frequency=99).fit(
        model,
        frame,
        features={"ids": "token ids", "image": "pixels"},
        label={"kind": "parity", "size": "sum"},
        epochs=4,
    )
    scored, local = fitted.transform(frame).collect(), frame.toPandas()
    assert fitted.classes == {"kind": ["even", "odd"], "size": None}
    assert [row.prediction.kind for row in scored] == [row.parity for row in scored]
    np.testing.assert_allclose([row.prediction.size for row in scored], fitted.predict(local)["size"], atol=1e-5)
    np.testing.assert_allclose([row.probability.kind for row in scored], fitted.predict_proba(local)["kind"], atol=1e-5)
    scores = fitted.evaluate(frame)
    assert (scores["kind_accuracy"], scores["size_r2"]) == pytest.approx((1, 1), abs=0.01)
