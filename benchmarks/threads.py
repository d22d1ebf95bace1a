"""ParallelWrapper on the Fashion-MNIST MLP: two threads beside one."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from common import fashion_mnist, race, report
from networks import mlp

import sparktrain as st
from sparktrain.torch import TorchModel

EPOCHS = 10


def main() -> None:
    train, (test_x, test_y) = fashion_mnist("train"), fashion_mnist("t10k")

    def fit(model: Any, workers: int) -> st.FittedModel:
        options = {"batch_size": 64, "optimizer": st.Adam(), "threads_per_worker": 1, "progress": False}
        return st.ParallelWrapper(num_workers=workers, **options).fit(model, train, epochs=EPOCHS)

    targets = {}
    for name, model in (("NumPy", st.MLPClassifier(hidden_layer_sizes=[256, 128])), ("torch", TorchModel(mlp))):
        runners = {"1 worker": partial(fit, model, 1), "2 workers": partial(fit, model, 2)}
        seconds, fitted = race(runners, 3)
        for way, model in fitted.items():
            print(f"{name:6}{way:12}{seconds[way]:5.1f} s  accuracy {np.mean(model.predict(test_x) == test_y):.4f}")
        speedup = seconds["1 worker"] / seconds["2 workers"]
        targets[f"{name}: two threads are at least 1.5 times as fast as one ({speedup:.2f})"] = speedup >= 1.5
    report(targets)


if __name__ == "__main__":
    main()
