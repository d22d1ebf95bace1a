"""What must hold among GPUs, shown without one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import blobs, planned, wrapper

import sparktrain as st
from sparktrain.torch import TorchModel, devices
from sparktrain.torch.networks.network import TorchNetwork
from sparktrain.training.worker import Replica

X, Y = blobs(40)


@pytest.fixture(scope="module")
def fitted():
    return wrapper().fit(TorchModel(torch.nn.Linear(4, 2)), (X, Y), epochs=1)


@pytest.mark.parametrize("device", ["cuda", "cuda:63"])
def test_a_model_that_was_trained_on_a_gpu_scores_where_there_is_none(fitted, device):
    model = copy.copy(fitted.model)
    model.device = device
    moved = replace(fitted, model=model)
    np.testing.assert_allclose(moved.predict_proba(X), fitted.predict_proba(X), atol=1e-5)
    np.testing.assert_allclose(moved.predict_proba({"features": X[0]}), fitted.predict_proba(X[:1]), atol=1e-5)
    assert moved.evaluate((X, Y))["examples"] == 40


def test_a_process_that_is_given_another_gpu_stages_its_shard_anew_and_frees_the_old(fitted, monkeypatch):
    job, staged = replace(planned(st.LogisticRegression(), 40)[1], model=fitted.model.on_cpu()), []
    monkeypatch.setattr(TorchNetwork, "stage", lambda network, shard: staged.append(shard[:]) or staged[-1])
    for gpu in (0, 0, 1):
        job.keep_only(gpu)
        Replica(job, 0, gpu).loader({"train": st.DataSet(X, Y)})
    assert len(staged) == 2
    assert job.staged == {(0, 1): staged[1]}


def test_each_thread_that_computes_makes_its_gpu_the_current_one(fitted, monkeypatch):
    calls, network = [], fitted.model.build(fitted.signature)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("emptied"))
    monkeypatch.setattr(devices, "_USED", set())
    first, second = torch.device("cuda", 2), torch.device("cuda", 3)
    network.device = first
    network.forward(X)
    devices.release_others(first)
    devices.release_others(second)
    assert calls == [first, "emptied"]
