"""ParallelWrapper on the Fashion-MNIST MLP: two threads beside one."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from common import fashion_mnist, race, report
from ddp import mlp

import sparktrain as st
from sparktrain.torch import TorchModel

EPOCHS = 5


def main() -> None:
    train, (test_x, test_y) = fashion_mnist("train"), fashion_mnist("t10k")

    def fit(model: Any, workers: int, **options: Any) -> st.FittedModel:
        options = {"batch_size": 64, "optimizer": st.Adam(), "threads_per_worker": 1, "progress": False, **options}
        return st.ParallelWrapper(num_workers=workers, **options).fit(model, train, epochs=EPOCHS)

    targets = {}
    for name, model in (("NumPy", st.MLPClassifier(hidden_layer_sizes=[256, 128])), ("torch", TorchModel(mlp))):
        runners = {"1 worker": partial(fit, model, 1), "2 workers": partial(fit, model, 2)}
        seconds, fitted = race(runners, 3)
        others = {
            "1 worker of 2 threads": partial(fit, model, 1, threads_per_worker=2),
            "2 workers, shared updates": partial(fit, model, 2, training_mode="shared_gradients"),
        }
        for found, more in zip((seconds, fitted), race(others, 1), strict=True):
            found.update(more)
        for way, model in fitted.items():
            print(f"{name:6}{way:27}{seconds[way]:5.1f} s  accuracy {np.mean(model.predict(test_x) == test_y):.4f}")
        speedup = seconds["1 worker"] / seconds["2 workers"]
        targets[f"{name}: two threads are at least 1.5 times as fast as one ({speedup:.2f})"] = speedup >= 1.5
    report(targets)


if __name__ == "__main__":
    main()
