"""torch modules on a real GPU, against the CPU and against a plain loop. ``make test-gpu`` runs these."""

import copy
import pickle
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from pytorch.test_embeddings import IDS, Product
from pytorch.test_torch_model import NAMED, TASKS, Awkward, Tagger, sequences
from pytorch.test_torch_optimizers import GROUPS, by_group, net, one_cycle
from pytorch.test_unlabelled import IDS as TOKENS
from pytorch.test_unlabelled import Bigrams
from support import Crash, blobs, ratings, wrapper
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel, TorchOptimizer
from sparktrain.torch.devices import StagedRows
from sparktrain.training.worker import train_round

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
X, Y = blobs(60, classes=3)


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    """cuDNN would round its products to 10 bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Recurrent(nn.Module):
    """cuDNN moves a recurrent layer's weights into a block of its own."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(2, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 2, 2))[0][:, -1])


class Flattening(Recurrent):
    def forward(self, x):
        self.cell.flatten_parameters()
        return super().forward(x)


def deep():
    return nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3))


def convolutional():
    layers = nn.Conv2d(1, 3, 2, padding=1, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 3)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers)


def dropping():
    return nn.Sequential(nn.Linear(4, 32), nn.Dropout(), nn.Linear(32, 3))


def on_both(build, data=(X, Y), options=None, model=None, atol=1e-4, **arguments):
    trainers = [wrapper(**options or {}) for _ in range(2)]
    fits = [
        trainer.fit(TorchModel(build, device=device, **model or {}), data, epochs=2, **arguments)
        for trainer, device in zip(trainers, ("auto", "cpu"), strict=True)
    ]
    assert [each.trainers[0].get_model().device.type for each in trainers] == ["cuda", "cpu"]
    torch.testing.assert_close(*(each.to_torch().state_dict() for each in fits), atol=atol, rtol=0)
    assert fits[0].history[-1] == pytest.approx(fits[1].history[-1], abs=10 * atol)
    return fits


@pytest.mark.parametrize("build", [Awkward, Recurrent, Flattening, convolutional])
@pytest.mark.parametrize("optimizer", [st.SGD(momentum=0.9, clip_norm=0.5), st.AdamW(epsilon=1e-4)])
def test_a_gpu_gives_the_cpus_model(build, optimizer):
    on_gpu, on_cpu = on_both(build, options={"optimizer": optimizer}, validation=0.2)
    np.testing.assert_allclose(on_gpu.predict_proba(X), on_cpu.predict_proba(X), atol=1e-4)
    np.testing.assert_allclose(on_gpu.predict_proba({"features": X[0]}), on_cpu.predict_proba(X[:1]), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": st.Rprop()},
        {"optimizer": st.RMSProp()},
        {"optimizer": st.AdaGrad()},
        {"training_mode": "shared_gradients", "optimizer": st.SGD(), "threshold": 1e-4},
    ],
)
def test_other_optimizers_and_shared_updates(options):
    on_both(lambda: nn.Linear(4, 3), options=options, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": st.Muon(learning_rate=0.003)},
        {"optimizer": st.Muon(learning_rate=0.003, nesterov=False)},
        {"optimizer": st.Muon(learning_rate=0.01, keep_norm=True)},
        {"optimizer": st.SGD(learning_rate=0.01), "outer_optimizer": st.Muon(), "averaging_frequency": 1},
    ],
)
def test_muon(options):
    on_gpu, _ = on_both(deep, options=options, atol=1e-3)
    assert on_gpu.model.hidden_matrices == ["0.weight", "2.weight"]


def test_padded_inputs_and_weighted_rows():
    table = {**sequences(), "w": np.arange(80) % 3}
    on_both(Tagger, table, model={"task": TASKS}, sample_weight="w", validation=0.2, atol=1e-3, **NAMED)


def test_row_tables():
    options = {"batch_size": 100, "averaging_frequency": 5, "optimizer": st.SGD()}
    on_gpu, on_cpu = on_both(Product, ratings(), options, {"task": "regression"}, atol=2e-3, validation=0.1, **IDS)
    assert on_gpu.history[1]["val_loss"] < 0.8 * on_gpu.history[0]["val_loss"]
    np.testing.assert_allclose(on_gpu.predict(ratings()), on_cpu.predict(ratings()), atol=1e-2)


def test_a_module_and_a_loss_that_are_already_on_the_gpu_follow_a_plain_loop():
    torch.manual_seed(0)
    module, loss = Awkward().cuda(), nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3], device="cuda"))
    trainer = wrapper(num_workers=1, optimizer=st.AdamW(learning_rate=0.01), shuffle_limit=0, averaging_frequency=4)
    fitted = trainer.fit(TorchModel(module, loss=loss), (X, Y), epochs=2)

    optimizer, x, y = torch.optim.AdamW(module.parameters(), lr=0.01), torch.tensor(X).cuda(), torch.tensor(Y).cuda()
    losses = []
    for start in [*range(0, 60, 10)] * 2:
        optimizer.zero_grad()
        losses.append(loss(module(x[start : start + 10]), y[start : start + 10]))
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(fitted.to_torch().state_dict(), module.cpu().state_dict(), rtol=0, atol=1e-5)
    assert fitted.history[-1]["loss"] == pytest.approx(torch.stack(losses[6:]).mean().item(), abs=1e-5)


def test_the_model_and_the_shard_are_on_the_device_and_frozen_weights_go_there_once():
    seen = set()

    def look(layer, inputs):
        seen.add((inputs[0].device.type, layer.weight.data_ptr() if inputs[0].is_cuda else 0))

    module = Awkward()
    module.frozen.register_forward_pre_hook(look)
    trainer = wrapper()
    fitted = trainer.fit(TorchModel(module, device="cuda:0"), (X, Y), epochs=2)
    assert sorted(device for device, _ in seen) == ["cpu", "cuda"]  # The driver's trial, and one copy for two workers.
    assert [type(each) for each in trainer.trainers[0].replica.job.staged.values()] == [StagedRows] * 2
    assert {each.device.type for each in fitted.to_torch().parameters()} == {"cpu"}


def test_a_staged_shard_gives_the_model_of_one_that_stays_on_the_host(monkeypatch):
    x, y = blobs(9000, classes=3)
    table, trainers = {"features": x, "label": y, "w": np.arange(9000) % 3}, [wrapper(batch_size=500) for _ in range(2)]
    staged = trainers[0].fit(TorchModel(deep), table, sample_weight="w", epochs=2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    streamed = trainers[1].fit(TorchModel(deep), table, sample_weight="w", epochs=2)
    assert [len(each.trainers[0].replica.job.staged) for each in trainers] == [2, 0]
    np.testing.assert_array_equal(staged.flat_parameters, streamed.flat_parameters)


@pytest.mark.parametrize("optimizer", [st.AdamW(clip_norm=1.0), st.SGD(momentum=0.9), st.Muon()])
@pytest.mark.parametrize("hooks", [[], [st.TrainingHook()]])
def test_a_step_never_waits_for_the_gpu(optimizer, hooks):
    class Strict(st.Trainer):
        def fit_minibatch(self, minibatch, etl_seconds):
            torch.cuda.set_sync_debug_mode("error")
            try:
                super().fit_minibatch(minibatch, etl_seconds)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        trainer = wrapper(num_workers=1, trainer=Strict, optimizer=optimizer, hooks=hooks)
        assert trainer.fit(TorchModel(dropping), (X, Y), epochs=1).history[0]["examples"] == 60

        class Reads(st.TrainingListener):
            def on_step(self, context):
                assert context.loss > 0

        with pytest.raises(RuntimeError, match="synchronizing"):
            replace(trainer, listeners=[Reads()]).fit(TorchModel(dropping), (X, Y), epochs=1)


def test_a_loss_that_is_read_late_still_names_the_step_that_diverged():
    class Spoil(st.TrainingHook):
        def pre_update(self, minibatch, model):
            if minibatch.position.step == 2:
                model.flat_parameters *= torch.nan

    with pytest.raises(st.DivergenceError, match="worker 0's loss became NaN or infinite by step 3 "):
        wrapper(num_workers=1, hooks=[Spoil()], optimizer=st.SGD()).fit(TorchModel(deep), (X, Y), epochs=1)


class DrawsOnTheCpu(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + torch.rand([]) if self.training else 1)


@pytest.mark.parametrize("build", [dropping, DrawsOnTheCpu])
def test_random_layers_follow_the_seed_and_leave_the_users_generators_alone(build):
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    module = dropping() if build is dropping else DrawsOnTheCpu(4, 3)
    torch.set_rng_state(before[0])
    options = {"shuffle_limit": 0, "repartition": False}
    tables = [(X[:30], Y[:30]), (X[30:], Y[30:])]
    same, again, other = (wrapper(seed=seed, **options).fit(TorchModel(module), tables, epochs=2) for seed in (1, 1, 2))
    np.testing.assert_array_equal(same.flat_parameters, again.flat_parameters)
    assert not np.array_equal(same.flat_parameters, other.flat_parameters)
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_autocast_computes_in_bfloat16_and_follows_float32():
    seen, module = set(), deep()
    module[2].register_forward_hook(lambda layer, _, out: seen.add((out.device.type, out.dtype, layer.weight.dtype)))
    trainer = wrapper(optimizer=st.SGD(learning_rate=0.02))
    half = trainer.fit(TorchModel(module, autocast="bfloat16"), (X, Y), epochs=4)
    assert {each[1:] for each in seen if each[0] == "cuda"} == {(torch.bfloat16, torch.float32)}
    full = trainer.fit(TorchModel(module), (X, Y), epochs=4)
    np.testing.assert_allclose(half.predict_proba(X), full.predict_proba(X), atol=0.02)
    assert half.evaluate((X, Y))["accuracy"] > 0.8


@pytest.mark.parametrize("case", ["dropout", "batch norm", "row tables"])
def test_a_resumed_fit_gives_the_undisturbed_model(case, tmp_path):
    def fit(callbacks=(), device="auto", **arguments):
        trainer = wrapper(averaging_frequency=2, callbacks=list(callbacks), checkpoint_every=1)
        if case == "row tables":
            model = TorchModel(Product, task="regression", device=device)
            return trainer.fit(model, ratings(200, 10, 5), epochs=3, **IDS, **arguments)
        model = TorchModel(dropping if case == "dropout" else Awkward, device=device)
        return trainer.fit(model, (X, Y), epochs=3, **arguments)

    with pytest.raises(SystemError, match="injected"):
        fit([Crash(4)], checkpoint_dir=tmp_path)
    resumed = fit(checkpoint_dir=tmp_path, resume=True)
    torch.testing.assert_close(resumed.to_torch().state_dict(), fit().to_torch().state_dict(), rtol=0, atol=0)


def test_a_model_is_saved_loaded_and_trained_on(tmp_path):
    fitted = wrapper().fit(TorchModel(Awkward, device="cuda"), (X, Y), epochs=2)
    fitted.save(tmp_path / "model")
    for loaded in (st.load(tmp_path / "model", module=Awkward), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_allclose(loaded.predict_proba(X), fitted.predict_proba(X), atol=1e-5)
        assert wrapper().fit(loaded, (X, Y), epochs=5).evaluate((X, Y))["loss"] < fitted.evaluate((X, Y))["loss"]


def test_a_new_replica_in_each_round_as_on_spark_gives_the_threads_result():
    """A Spark task unpickles the job, and builds its replica on the GPU that it was given."""
    trainer = wrapper(num_workers=1, optimizer=st.Adam())
    fitted = trainer.fit(TorchModel(Awkward), (X, Y), epochs=1)
    job = pickle.loads(pickle.dumps(replace(trainer.trainers[0].replica.job, staged={})))
    shards, round = {"train": OnHost(X, Y)}, job.schedule.rounds(1)[0]
    job.keep_only(0)
    on_gpu, on_cpu = (train_round(job, fitted.state, round, 0, shards, gpu) for gpu in (0, None))
    assert list(job.staged) == [(0, 0)]
    sent = pickle.loads(pickle.dumps(on_gpu))
    np.testing.assert_allclose(sent.parameters, on_cpu.parameters, atol=1e-5)
    np.testing.assert_allclose(sent.updater_state, on_cpu.updater_state, atol=1e-4)


class OnHost(st.DataSet):
    dense_bytes = X.nbytes


@pytest.mark.parametrize("adapters", [False, True])
def test_a_transformer_follows_a_plain_loop(adapters):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    torch.manual_seed(0)
    module = transformers.BertForSequenceClassification(config)
    if adapters:
        peft = pytest.importorskip("peft")
        module = peft.get_peft_model(module, peft.LoraConfig(task_type="SEQ_CLS", r=4))
    random = np.random.default_rng(0)
    ids = [random.integers(1, 50, random.integers(3, 20)) for _ in range(60)]
    trainer = wrapper(num_workers=1, shuffle_limit=0, optimizer=st.AdamW(learning_rate=1e-3, epsilon=1e-6))
    table = {"ids": ids, "label": Y % 2}
    fitted = trainer.fit(TorchModel(module), table, features={"input_ids": "ids"}, epochs=2)

    start = copy.deepcopy(module.state_dict())
    optimizer = torch.optim.AdamW(module.cuda().train().parameters(), lr=1e-3, eps=1e-6)
    for first in [*range(0, 60, 10)] * 2:
        padded = nn.utils.rnn.pad_sequence([torch.tensor(each) for each in ids[first : first + 10]], True).cuda()
        optimizer.zero_grad()
        labels = torch.tensor(Y[first : first + 10] % 2).cuda()
        module(input_ids=padded, attention_mask=padded > 0, labels=labels).loss.backward()
        optimizer.step()
    trained = fitted.to_torch().state_dict()
    torch.testing.assert_close(trained, module.cpu().state_dict(), rtol=0, atol=1e-4)
    assert max((trained[name] - each).abs().max() for name, each in start.items()) > 3e-3


@pytest.mark.parametrize(
    "optimizer",
    [
        st.AdamW(learning_rate=0.01, epsilon=1e-4, clip_norm=0.5, groups=GROUPS),
        st.SGD(momentum=0.9, weight_decay=0.1, groups=GROUPS),
        TorchOptimizer(partial(by_group, eps=1e-4, fused=True), scheduler=one_cycle, clip_norm=0.5),
        TorchOptimizer(partial(by_group, kind=torch.optim.Adagrad, eps=1e-4)),
    ],
)
def test_groups_torchs_optimizers_and_micro_batches(optimizer):
    on_both(net, options={"optimizer": optimizer, "averaging_frequency": 2}, model={"micro_batch_size": 4})


def test_a_language_model_has_the_cpus_perplexity():
    options, columns = {"optimizer": st.SGD(learning_rate=0.1)}, {"features": {"input_ids": "ids"}, "label": None}
    on_gpu, _ = on_both(
        Bigrams, {"ids": TOKENS}, options, {"micro_batch_size": 4}, validation={"ids": TOKENS}, **columns
    )
    assert on_gpu.history[1]["val_perplexity"] < on_gpu.history[0]["val_perplexity"]
