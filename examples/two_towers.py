"""Two towers, one for users and one for items. Each joins an id's embedding with what else is known of it."""

import numpy as np
import pandas as pd
import torch
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel


class Tower(nn.Module):
    def __init__(self, ids: int, facts: int) -> None:
        super().__init__()
        self.ids, self.facts = nn.Embedding(ids, 8, sparse=True), nn.Linear(facts, 8)  # sparse=True makes a row table.
        nn.init.normal_(self.ids.weight, std=0.05)

    def forward(self, ids: torch.Tensor, facts: torch.Tensor) -> torch.Tensor:
        return self.ids(ids) + self.facts(facts)


class TwoTowers(nn.Module):
    def __init__(self, vocabulary_sizes: dict[str, int]) -> None:
        super().__init__()
        self.users, self.items = Tower(vocabulary_sizes["user"], 1), Tower(vocabulary_sizes["item"], 1)

    def forward(self, user: torch.Tensor, age: torch.Tensor, item: torch.Tensor, price: torch.Tensor) -> torch.Tensor:
        return (self.users(user, age) * self.items(item, price)).sum(dim=1, keepdim=True)


# Made-up clicks: older users like dearer items, and each user has a taste that no column shows.
random = np.random.default_rng(0)
(ages, tastes), (prices, styles) = random.normal(size=(2, 400)), random.normal(size=(2, 200))
user, item = random.integers(400, size=30_000), random.integers(200, size=30_000)
clicks = pd.DataFrame(
    {
        "user": [f"user-{each}" for each in user],
        "age": 45 + 12 * ages[user],
        "item": 7000 + item,
        "price": 50 + 10 * prices[item],
        "clicked": ages[user] * prices[item] + tastes[user] * styles[item] > 0,
    }
)
train, test = clicks[3000:], clicks[:3000]

# With a DataFrame of these columns, ParameterAveragingTrainingMaster().fit takes the same arguments.
fitted = st.ParallelWrapper(num_workers=2, batch_size=256, row_learning_rate=0.3).fit(
    TorchModel(TwoTowers),
    train,
    features={"user": "user", "age": ["age"], "item": "item", "price": ["price"]},
    categorical=["item"],  # Its numbers are ids. Strings always are.
    label="clicked",
    epochs=6,
)
print(f"Test AUC: {fitted.evaluate(test)['auc']:.3f}")
print(f"Test AUC for new users: {fitted.evaluate(test.assign(user='new'))['auc']:.3f}")
