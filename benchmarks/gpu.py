"""ParallelWrapper on one GPU, beside a plain PyTorch loop with the same module, minibatches and optimizer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import networks
import numpy as np
import torch
from common import fashion_mnist, race
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel

EPOCHS, BATCH, RATE = 5, 256, 0.003


def plain_loop(build: Callable[[], nn.Module], x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """All rows on the device, fused Adam, and no wait for the device until the end."""
    rows, labels, module = torch.tensor(x).cuda(), torch.tensor(y).cuda(), build().cuda()
    optimizer = torch.optim.Adam(module.parameters(), lr=RATE, fused=True)
    batches = [chosen for _ in range(EPOCHS) for chosen in torch.randperm(len(x), device="cuda").split(BATCH)]
    for step, chosen in enumerate(batches):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / len(batches))
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(rows[chosen]), labels[chosen]).backward()
        optimizer.step()
    module.cpu().eval()
    return lambda test: module(torch.tensor(test)).argmax(1).numpy()


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU and a CUDA build of torch.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    train, (test_x, test_y) = fashion_mnist("train"), fashion_mnist("t10k")
    optimizer = st.Adam(learning_rate=st.LinearDecay(RATE))
    wrapper = st.ParallelWrapper(num_workers=1, batch_size=BATCH, optimizer=optimizer, progress=False)
    for build in (networks.mlp, networks.cnn):
        runners = {
            "float32": partial(wrapper.fit, TorchModel(build), train, epochs=EPOCHS),
            "bfloat16": partial(wrapper.fit, TorchModel(build, autocast="bfloat16"), train, epochs=EPOCHS),
            "plain loop": partial(plain_loop, build, *train),
        }
        seconds, results = race(runners, 3)
        for name, result in results.items():
            accuracy = np.mean(getattr(result, "predict", result)(test_x) == test_y)
            rounds = f", {result.stats.seconds('map_partitions'):.2f} s of it in rounds" if name != "plain loop" else ""
            print(f"{build.__name__:5}{name:12}accuracy {accuracy:.4f}  {seconds[name]:.2f} s{rounds}")


if __name__ == "__main__":
    main()
