"""One of each kind of thing that a release can store. ``python releases.py FOLDER [NAME...]`` writes them.

Run it once for each release, with that release's sparktrain on the path. The folders are never written again.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import sparktrain as st


def rows(count, seed):
    """A column of each kind, with nulls, a placeholder and a long tail."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": np.where(random.random(count) < 0.1, np.nan, random.normal(40, 9, count).round()),
            "colour": random.choice(["red", "green", "blue", None], count),
            "income": np.where(random.random(count) < 0.03, 999_999, random.normal(500, 90, count).round()),
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(10**7, size=count), "s"),
            "pair": [[value, 9999.0 if value > 1.8 else value / 3] for value in random.normal(size=count).round(2)],
            "spent": random.lognormal(0, 2, count).round(2),
            "user": [f"u{number}" for number in random.integers(30, size=count)],
            "item": random.integers(20, size=count),
            "tags": [list(random.choice(list("abcde"), random.integers(3))) for _ in range(count)],
            "note": [" ".join(random.choice(["late", "Good", "box", "very"], 3)) for _ in range(count)],
            "wide": list(np.eye(260, dtype=np.float32)[random.integers(260, size=count)] * 3),
            "days": random.integers(1, 9, count),
        }
    )
    signal = (table.age.fillna(40) - 40) / 9 + (table.colour == "red") + random.normal(size=count)
    labels = {"kind": np.where(signal > 0.3, "yes", "no"), "three": np.digitize(signal, [0, 1]), "amount": signal * 50}
    return table.assign(**labels, count=random.poisson(table.days * np.exp(signal / 4)), big=signal > 1, low=signal < 0)


def torch_model():
    from torch import nn

    from sparktrain.torch import TorchModel

    return TorchModel(lambda inputs, classes: nn.Sequential(nn.Linear(inputs, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)))


def autoencoder():
    from torch import nn

    from sparktrain.torch import TorchModel

    class Autoencoder(nn.Linear):
        def forward(self, x):
            code = super().forward(x)
            return code, (code @ self.weight - x).square().mean()

    return TorchModel(lambda: Autoencoder(2, 1), output=0)


def keras_model():
    from sparktrain.keras import KerasModel

    import keras  # isort: skip

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")])
    model.layers[0].set_weights([np.eye(2, 3), np.zeros(3)])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return KerasModel(model)


DENSE = ["age", "colour", "income", "at", "pair", "spent"]
SMALL = {"hidden_layer_sizes": [4], "embedding_size": 2, "ensemble_size": 2}
CASES = {
    "tabular": (
        lambda: st.TabularClassifier(**SMALL),
        {"label": "three", "features": ["age", "note", "colour", "tags", "wide"], "hash_features": {"note": 64}},
    ),
    "tabular-counts": (
        lambda: st.TabularRegressor(**SMALL, loss="poisson"),
        {"label": "count", "features": ["colour", "pair", "income"], "exposure": "days"},
    ),
    "quantiles": (
        lambda: st.LinearRegression(loss="quantile", quantiles=[0.1, 0.9]),
        {"label": "amount", "features": DENSE, "validation": 0.2},
    ),
    "mlp": (lambda: st.MLPClassifier(hidden_layer_sizes=[3]), {"label": ["big", "low"], "features": DENSE}),
    "sparse": (st.LinearSVC, {"label": "kind", "features": ["age", "wide", "colour", "note"], "hash_features": "note"}),
    "ratings": (lambda: st.MatrixFactorization(rank=2), {"label": "amount", "features": ["user", "item"]}),
    "pairs": (lambda: st.MatrixFactorization(rank=2, implicit=True), {"label": None, "features": ["user", "item"]}),
    "monotone": (
        lambda: st.TabularClassifier(**SMALL, monotone={"age": 1}),
        {"label": "kind", "features": ["age", "colour"]},
    ),
    "ranker": (lambda: st.TabularRanker(**SMALL), {"label": "three", "features": ["age", "colour"], "query": "user"}),
    "histories": (
        lambda: st.HistoryRecommender(rank=2),
        {"label": None, "features": ["user", "item", "colour"], "order": "at"},
    ),
    "torch": (torch_model, {"label": "kind", "features": ["age", "colour"]}),
    "autoencoder": (autoencoder, {"label": None, "features": ["days", "spent"]}),
    "keras": (keras_model, {"label": "three", "features": ["days", "spent"]}),
}


class Pause(st.Callback):
    def on_epoch_end(self, context):
        context.stop(resumable=True)


def fit(name, callbacks=(), **arguments):
    wrapper = st.ParallelWrapper(num_workers=2, callbacks=callbacks, progress=False, collect_training_stats=False)
    if name == "autoencoder":
        wrapper = replace(wrapper, optimizer=st.Adam(groups=[st.ParameterGroup("bias", rate_factor=3)]))
    return wrapper.fit(CASES[name][0](), rows(300, 0), epochs=2, **CASES[name][1], **arguments)


def answers(fitted):
    if fitted.config.get("order"):
        return fitted.recommend(history=rows(6, 1), k=2).score.tolist()
    return (fitted.predict_proba if fitted.classes else fitted.predict)(rows(6, 1)).tolist()


def write_checkpoint(name, folder):
    """After the first of two epochs. It is also a saved model, so it stands for both."""
    paused = fit(name, [Pause()], checkpoint_dir=folder)
    for earlier in sorted(folder.glob("round-*"))[:-1]:
        shutil.rmtree(earlier)
    return {"answers": answers(paused), "final answers": answers(fit(name))}


def write_mlflow(folder):
    """The folder's copy of sparktrain is left out, so that today's code must read it."""
    from sparktrain.mlflow import save_model

    wrapper = st.ParallelWrapper(progress=False, collect_training_stats=False)
    fitted = wrapper.fit(st.LogisticRegression(), rows(99, 0), label="kind", features=DENSE)
    save_model(fitted, folder)
    shutil.rmtree(folder / "code")
    return {"answers": answers(fitted), "predictions": fitted.predict(rows(6, 1)).tolist()}


def spark_rows(spark, count, seed):
    return spark.createDataFrame(rows(count, seed)[["days", "spent", "user", "item", "note", "amount"]])


def write_parameter_server(folder):
    from sparktrain.paramserver import ParameterServerTrainingMaster
    from sparktrain.testing import local_session

    frame = spark_rows(local_session(), 60, 0)
    master = ParameterServerTrainingMaster(num_workers=1, progress=False, collect_training_stats=False)
    model, columns = st.LinearRegression(), {"features": ["days", "note"], "hash_features": {"note": 2**30}}
    (fitted := master.fit(model, frame, label="amount", epochs=2, **columns)).save(folder)
    return {"answers": answers(fitted)}


def write_pipeline(folder):
    """An estimator whose model is a Param, and the stage that it fits."""
    from sparktrain.ml import SparkTrainRegressor
    from sparktrain.testing import local_session

    spark, model = local_session(), st.LinearRegression(loss="huber", delta=20)
    estimator = SparkTrainRegressor(model=model, featuresCols=["days", "user"], labelCol="amount", epochs=2)
    estimator.setCollectTrainingStats(False)
    estimator.save(str(folder / "estimator"))
    (stage := estimator.fit(spark_rows(spark, 99, 0))).save(str(folder / "stage"))
    return {"answers": [row.prediction for row in stage.transform(spark_rows(spark, 6, 1)).collect()]}


if __name__ == "__main__":
    root, others = Path(sys.argv[1]).absolute(), {"mlflow": write_mlflow, "pipeline": write_pipeline}
    others["parameter-server"] = write_parameter_server
    expected = {
        name: others[name](root / name) if name in others else write_checkpoint(name, root / name)
        for name in sys.argv[2:] or [*CASES, *others]
    }
    for leftover in [*root.rglob(".*.crc"), *root.rglob("_SUCCESS"), *root.rglob("fit-*")]:
        leftover.unlink()
    (root / "expected.json").write_text(json.dumps(expected) + "\n")
