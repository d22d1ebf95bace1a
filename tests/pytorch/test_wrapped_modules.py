"""Parametrizations, torch.compile and autocast."""

import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from support import ROOT, blobs, wrapper
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, parametrize

import sparktrain as st
from sparktrain.torch import TorchModel

X, Y = blobs(40, classes=3)
IDS = {"ids": [[1 + row % 2] + [3] * (row % 5) for row in range(40)], "label": np.arange(40) % 2}


class Positive(nn.Module):
    def forward(self, weight):
        return weight.abs()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = parametrizations.weight_norm(nn.LSTM(4, 3, batch_first=True), "weight_hh_l0")

    def forward(self, x):
        return self.lstm(torch.stack([x, x], 1))[0][:, -1]


PARAMETRIZED = {
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral_norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 3))),
    "orthogonal": lambda: nn.Sequential(parametrizations.orthogonal(nn.Linear(4, 4)), nn.Linear(4, 3)),
    "own": lambda: parametrize.register_parametrization(nn.Linear(4, 3), "weight", Positive()),
    "recurrent": Recurrent,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", PARAMETRIZED.values(), ids=PARAMETRIZED)
def test_a_parametrized_module_trains_pickles_saves_and_loads(build, tmp_path):
    net, trainer = build(), wrapper(num_workers=1, batch_size=40, optimizer=st.SGD(learning_rate=0.1))
    fitted = trainer.fit(pickle.loads(cloudpickle.dumps(TorchModel(net))), (X, Y), epochs=3)
    cloudpickle.dumps(TorchModel(lambda: net))
    fitted.save(tmp_path)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(net(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
    torch.testing.assert_close(fitted.to_torch().state_dict(), net.state_dict(), rtol=0, atol=1e-5)
    expected = net.eval()(torch.tensor(X)).softmax(1).detach()
    for each in (
        st.load(tmp_path, trust=True),
        st.load(tmp_path, module=build),
        cloudpickle.loads(cloudpickle.dumps(fitted)),
    ):
        np.testing.assert_allclose(each.predict_proba(X), expected, atol=1e-5)


def test_removing_the_parametrization_of_the_trained_module_leaves_the_users():
    net = PARAMETRIZED["weight_norm"]()
    fitted = wrapper().fit(TorchModel(net), (X, Y), epochs=1)
    parametrize.remove_parametrizations(fitted.to_torch(), "weight")
    assert net.weight.shape == fitted.to_torch().weight.shape == (3, 4)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(4, 4), nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
        self.head[0].bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, ids, ids_mask=None):
        words = self.words(ids) if ids_mask is None else self.words(ids) * ids_mask[..., None]
        return self.head(words.sum(1) * self.scale)


def whole(net, backend):
    return torch.compile(net, backend=backend)


def in_part(net, backend):
    net.head = torch.compile(net.head, backend=backend)
    return net


def in_place(net, backend):
    net.compile(backend=backend)
    return net


@pytest.mark.parametrize("compiled", [whole, in_part, in_place])
def test_a_compiled_module_trains_compiled_and_is_otherwise_the_plain_one(compiled, tmp_path):
    graphs = []
    torch.compiler.reset()
    net = compiled(Bag(), lambda graph, _: graphs.append(graph) or graph.forward)
    ours, plain = (wrapper().fit(TorchModel(each), IDS, features={"ids": "ids"}, epochs=1) for each in (net, Bag()))
    assert graphs
    ours.save(tmp_path)
    Bag().load_state_dict(ours.to_torch().state_dict())
    for each in (ours, *(st.load(tmp_path, **how) for how in ({"module": Bag}, {"module": net}, {"trust": True}))):
        np.testing.assert_allclose(each.predict_proba(IDS), plain.predict_proba(IDS), atol=1e-6)


@pytest.mark.parametrize("name", ["whole", "in_part"])
def test_format_1_of_a_compiled_module_predicts_as_it_did(name, tmp_path):
    folder = ROOT / "tests/fixtures/format-1" / f"compiled-{name}"
    st.load(folder, module=Bag).save(tmp_path)
    for path, module in ((folder, Bag), (folder, globals()[name](Bag(), "eager")), (tmp_path, Bag)):
        predicted = st.load(path, module=module).predict_proba(IDS)[:5]
        np.testing.assert_allclose(predicted, np.loadtxt(folder / "expected.txt"), atol=1e-6)


def test_with_autocast_one_loss_of_named_labels_gets_float32():
    seen = set()

    def loss(outputs, labels):
        seen.add(outputs["kind"].dtype)
        return cross_entropy(outputs["kind"], labels["kind"])

    model = TorchModel(nn.Linear(4, 3), loss=loss, autocast="bfloat16")
    wrapper().fit(model, (X, Y), label={"kind": "label"}, validation=0.2, epochs=1)
    assert seen == {torch.float32}
