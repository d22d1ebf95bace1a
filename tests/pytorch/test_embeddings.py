import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from support import master, ratings, wrapper
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel

IDS = {"features": {"user": "user", "item": "item"}, "categorical": ["item"]}


class Product(nn.Module):
    def __init__(self, vocabulary_sizes, sparse=True):
        super().__init__()
        self.users, self.items = (nn.Embedding(vocabulary_sizes[name], 4, sparse=sparse) for name in ("user", "item"))

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1, keepdim=True)


def fit(module=Product, rows=None, options=None, **arguments):
    model = module if isinstance(module, st.FittedModel) else TorchModel(module, task="regression")
    trainer = wrapper(**{"batch_size": 100, **(options or {})})
    return trainer.fit(model, ratings() if rows is None else rows, **{**IDS, "epochs": 16, **arguments})


@pytest.fixture(scope="module")
def fitted():
    return fit()


def test_ids_arrive_as_indices_and_sparse_embeddings_train_as_tables(fitted, tmp_path):
    test = ratings(seed=1)
    assert fitted.evaluate(test)["rmse"] < 0.35 and fitted.state.parameters.size == 0
    module, users = fitted.to_torch(), fitted.embeddings("user")
    assert module.users.weight[1:].tolist() == users["vector"].to_pylist() and module.items.num_embeddings == 61
    indices = fitted.encode({"user": ["u3", "new", None], "item": [1, 1, 1]}).features["user"]
    assert indices.tolist() == [users["id"].to_pylist().index("u3") + 1, 0, 0]
    assert fitted.state.tables[0].optimizer_states[0][0] > 0  # The unknown row was trained.
    fitted.save(tmp_path / "model")
    for loaded in (st.load(tmp_path / "model", module=Product), st.load(tmp_path / "model", trust=True)):
        assert (loaded.predict(test) == fitted.predict(test)).all()


def test_a_warm_start_grows_the_tables(fitted, tmp_path):
    new = ratings(seed=1).assign(user=lambda rows: "new " + rows.user)
    grown = fit(fitted, new)
    assert grown.embeddings("user")[:120] == fitted.embeddings("user") and grown.evaluate(new)["rmse"] < 0.35
    grown.save(tmp_path / "model")
    assert (st.load(tmp_path / "model", module=fitted.model).predict(new) == grown.predict(new)).all()


def test_a_dense_embedding_stays_in_the_vector_and_keeps_its_size():
    first = fit(lambda sizes: Product(sizes, sparse=False), epochs=1)
    second = fit(first, ratings(users=200), epochs=1)
    assert not second.state.tables and len(second.embeddings("user")) == 120


def test_too_few_rows_are_refused_before_the_first_round():
    with pytest.raises(st.DataError, match=r"'user' has 121 indices, but users.weight has 50 rows.*vocabulary_sizes"):
        fit(Product({"user": 50, "item": 70}))


def test_a_step_matches_row_wise_adagrad_on_torchs_own_gradient():
    module, rows = Product({"user": 9, "item": 60}), ratings(40).assign(user=np.arange(40) % 5)
    options = {"num_workers": 1, "batch_size": 40, "row_learning_rate": 0.3}
    found = fit(module, rows, options, epochs=1, categorical=None, normalize_target="none").named_parameters
    user, item, label = (torch.tensor(rows[name].to_numpy()) for name in rows)
    nn.functional.mse_loss(module(user, item)[:, 0], label.float()).backward()
    gradient = module.users.weight.grad.to_dense()
    expected = module.users.weight - 0.3 * gradient / (gradient.square().mean(1, keepdim=True) + 1e-20).sqrt()
    np.testing.assert_allclose(found["users.weight"], expected.detach(), atol=1e-5)


def test_an_array_of_strings_reaches_an_embedding_bag():
    class Bag(nn.Module):
        def __init__(self, vocabulary_sizes):
            super().__init__()
            self.bag, self.out = nn.EmbeddingBag(vocabulary_sizes["tags"], 4, mode="sum", sparse=True), nn.Linear(4, 2)

        def forward(self, tags, tags_mask):
            return self.out(self.bag(tags, per_sample_weights=tags_mask.float()))

    bags = [[f"t{each}" for each in np.random.default_rng(n).integers(9, size=n % 4)] for n in range(800)]
    rows = pd.DataFrame({"tags": bags, "label": ["t3" in each for each in bags]})
    fitted = wrapper(batch_size=20).fit(TorchModel(Bag), rows, features={"tags": "tags"}, epochs=20)
    assert fitted.evaluate(rows)["accuracy"] > 0.97 and len(fitted.embeddings("tags")) == 9


def test_the_module_travels_without_its_tables_and_spark_gives_the_threads_model(spark):
    rows, module = ratings(1000), Product({"user": 100_000, "item": 61})
    before, options = module.users.weight.clone(), {"batch_size": 100, "averaging_frequency": 3}
    expected, frame = fit(module, rows, options, epochs=1), spark.createDataFrame(rows).coalesce(1)
    assert len(pickle.dumps(expected.model)) < 20_000 and module.users.weight.equal(before)
    fitted = master(**options).fit(TorchModel(module, task="regression"), frame, epochs=1, **IDS)
    np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-5)
    np.testing.assert_allclose(fitted.transform(frame).toPandas().prediction, expected.predict(rows), atol=1e-4)


def test_two_inputs_share_one_vocabulary_also_after_a_warm_start(tmp_path):
    class Towers(nn.Module):
        def __init__(self, vocabulary_sizes):
            super().__init__()
            self.items = nn.Embedding(vocabulary_sizes["item"], 8, padding_idx=0, sparse=True)

        def forward(self, seen, item):
            return (self.items(seen).sum(dim=1) * self.items(item)).sum(dim=1, keepdim=True)

    def rows(*products):
        pairs = [(one, other) for one in products[:-1] for other in products[1:]] * 3
        return {
            "viewed": [[one] for one, _ in pairs],
            "product": [other for _, other in pairs],
            "label": [1.0] * len(pairs),
        }

    def indices(fitted, products):
        found = fitted.encode({"viewed": [[product] for product in products], "product": products}).features
        assert found["seen"][:, 0].tolist() == found["item"].tolist()
        return found["item"].tolist()

    model, features = (
        TorchModel(Towers, task="regression", shared_ids=["seen", "item"]),
        {"seen": "viewed", "item": "product"},
    )
    wrapper().fit(model, rows(*"abc"), features=features, epochs=1).save(tmp_path / "model")
    fitted = st.load(tmp_path / "model", module=Towers)
    assert sorted(first := indices(fitted, list("abc"))) == [1, 2, 3] and indices(fitted, ["d"]) == [0]
    for products in ("cde", "efg"):
        fitted = wrapper().fit(fitted, rows(*products), epochs=1)
    assert indices(fitted, list("abc")) == first and sorted(indices(fitted, list("defg"))) == [4, 5, 6, 7]
    with pytest.raises(ValueError, match="shared_ids names 'candidate', but the inputs of ids are 'seen'"):
        wrapper().fit(
            TorchModel(Towers, task="regression", shared_ids=["seen", "candidate"]), rows(*"abc"), features=features
        )
