"""Default options beside scikit-learn's defaults, on tables that the "auto" rules were not chosen on."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import pandas as pd
from common import DATA, fashion_mnist, start_spark
from sklearn import datasets, linear_model, metrics, neural_network, pipeline, preprocessing

import sparktrain as st


def tables() -> Iterator[tuple[str, pd.DataFrame, bool]]:
    """Each table's name, its rows with the column "label", and whether it is a regression."""
    yield "wine cultivars", datasets.load_wine(as_frame=True).frame.rename(columns={"target": "label"}), False
    quality = pd.read_csv(DATA / "wine/winequality-red.csv", sep=";").rename(columns={"quality": "label"})
    yield "wine quality", quality, True
    x, y = datasets.load_svmlight_file(str(DATA / "agaricus/agaricus.txt.train"))
    yield "mushrooms", pd.DataFrame(x.toarray()).add_prefix("x").assign(label=y), False
    x, y = fashion_mnist("t10k")
    yield "Fashion-MNIST, 10,000", pd.DataFrame({"pixels": x.tolist(), "label": y}), False


def main() -> None:
    spark = start_spark()
    warnings.simplefilter("ignore")
    for name, table, is_regression in tables():
        train, test = table[table.index % 5 > 0], table[::5]
        frame = spark.createDataFrame(train)
        x, test_x = (list(part.pixels) if "pixels" in part else part.drop(columns="label") for part in (train, test))
        network = {"hidden_layer_sizes": (128, 64), "random_state": 0}
        pairs = [
            (st.LogisticRegression(), linear_model.LogisticRegression(max_iter=1000)),
            (st.MLPClassifier(), neural_network.MLPClassifier(**network)),
        ]
        metric, score = "accuracy", metrics.accuracy_score
        if is_regression:
            pairs = [
                (st.LinearRegression(), linear_model.LinearRegression()),
                (st.MLPRegressor(), neural_network.MLPRegressor(**network)),
            ]
            metric, score = "rmse", metrics.root_mean_squared_error
        for model, peer in pairs:
            ours = st.ParameterAveragingTrainingMaster(progress=False).fit(model, frame).evaluate(test)[metric]
            predicted = pipeline.make_pipeline(preprocessing.StandardScaler(), peer).fit(x, train.label).predict(test_x)
            theirs = score(test.label, predicted)
            print(f"{name:22}{type(model).__name__:20}{metric:9}{ours:.3f}  scikit-learn {theirs:.3f}")


if __name__ == "__main__":
    main()
