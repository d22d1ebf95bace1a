"""A loss and a hook that refer to the module, in a file that the executors cannot import."""

import pytest
import torch
from support import blobs, frame_of, master
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel

NET = None


def loss(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels) + NET[0].weight.pow(2).sum()


def require_that_code_follows(spark):
    global NET
    NET = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))
    (x, y), bias = blobs(40, classes=3), NET[0].bias

    class Halve(st.TrainingHook):
        def post_update(self, minibatch, model):
            bias.data *= 0.5

    frame = frame_of(spark, x, y)
    trainer = master(optimizer=st.SGD(learning_rate=0.1), batch_size=20, hooks=[Halve()])
    fitted = trainer.fit(TorchModel(torch.compile(NET, backend="eager"), loss=loss), frame, epochs=2)
    score = fitted.evaluate(frame)["loss"]

    optimizer, rows = torch.optim.SGD(NET.parameters(), lr=0.1), torch.tensor(x)
    for _ in range(2):
        optimizer.zero_grad()
        loss(NET(rows), torch.tensor(y)).backward()
        optimizer.step()
        bias.data *= 0.5
    torch.testing.assert_close(fitted.to_torch().state_dict(), NET.state_dict(), rtol=0, atol=1e-5)
    assert score == pytest.approx(loss(NET(rows), torch.tensor(y)).item(), rel=1e-5)
