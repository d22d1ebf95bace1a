"""A module with two inputs and two outputs: a digit's image and a table of facts give the digit and its ink."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.see = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 62))
        self.digit, self.ink = nn.Linear(64, 10), nn.Linear(64, 1)

    def forward(self, image: torch.Tensor, facts: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = torch.cat([self.see(image).relu(), facts], dim=1)
        return {"digit": self.digit(hidden), "ink": self.ink(hidden)}


digits = load_digits()
table = {
    "pixels": digits.images[:, None] / 16,
    "parity": np.where(digits.target % 2, "odd", "even"),
    "target": digits.target,
    "ink": digits.data.sum(axis=1),
}
is_test = np.arange(len(digits.target)) % 5 == 0
train, test = ({name: column[rows] for name, column in table.items()} for rows in (~is_test, is_test))

# With a DataFrame of these columns, ParameterAveragingTrainingMaster().fit takes the same arguments.
fitted = st.ParallelWrapper(num_workers=2).fit(
    TorchModel(Reader, loss={"digit": nn.CrossEntropyLoss(), "ink": nn.MSELoss()}),
    train,
    features={"image": "pixels", "facts": ["parity"]},  # A name is a tensor as it is; a list is encoded.
    label={"digit": "target", "ink": "ink"},
    normalize_target="standard",  # The head is linear, so the target may be centred.
    epochs=8,
)
scores = fitted.evaluate(test)
print(f"Test accuracy: {scores['digit_accuracy']:.3f}\nTest R2: {scores['ink_r2']:.3f}")
