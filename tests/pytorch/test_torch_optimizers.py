"""Micro-batches, parameter groups and torch's own optimizers, against plain torch loops."""

import copy

import numpy as np
import pytest
import torch
from support import Crash, blobs, master, wrapper
from torch import nn, optim
from torch.optim import lr_scheduler

import sparktrain as st
from sparktrain.torch import TorchModel, TorchOptimizer

X, Y = blobs(60, classes=3)
ONE = {"num_workers": 1, "shuffle_limit": 0, "averaging_frequency": 4}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 3))


def by_group(module, kind=optim.AdamW, **settings):
    first, biases = [module[0].weight], [module[0].bias, module[2].weight, module[2].bias]
    groups = [{"params": first}, {"params": biases, "weight_decay": 0.0}]
    groups += [{"params": [module[3].weight], "lr": 0.05}, {"params": [module[3].bias], "lr": 0.05, "weight_decay": 0}]
    return kind(groups, lr=0.01, weight_decay=0.1, **settings)


GROUPS = [st.ParameterGroup(["*.bias", "2.*"], weight_decay=0), st.ParameterGroup("3.*", rate_factor=5)]


def plain(module, optimizer, after_step=None, after_epoch=None, clip=None, parts=1, loss=nn.functional.cross_entropy):
    x, y = torch.tensor(X), torch.tensor(Y)
    for _ in range(2):
        for rows in torch.arange(60).split(10):
            optimizer.zero_grad()
            for part in rows.chunk(parts):
                (loss(module(x[part]), y[part]) / parts).backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
            if after_step:
                after_step.step()
        if after_epoch:
            after_epoch.step()
    return module


def assert_same(fitted, module, start=None):
    torch.testing.assert_close(fitted.to_torch().state_dict(), module.state_dict(), rtol=0, atol=1e-5)
    start = start or net()
    assert max((a - b).abs().max() for a, b in zip(module.parameters(), start.parameters(), strict=True)) > 1e-3


@pytest.mark.parametrize(
    ("ours", "kind", "settings"),
    [
        (st.AdamW, optim.AdamW, {}),
        (st.Adam, optim.Adam, {}),
        (st.SGD, optim.SGD, {"momentum": 0.9}),
        (st.RMSProp, optim.RMSprop, {}),
    ],
)
def test_groups_and_micro_batches_follow_a_plain_loop(ours, kind, settings):
    optimizer = ours(learning_rate=0.01, weight_decay=0.1, clip_norm=0.5, groups=GROUPS, **settings)
    fitted = wrapper(optimizer=optimizer, **ONE).fit(TorchModel(net(), micro_batch_size=5), (X, Y), epochs=2)
    assert_same(fitted, plain(module := net(), by_group(module, kind, **settings), clip=0.5, parts=2))
    assert st.ParallelWrapper.from_config(fitted.config).optimizer == optimizer


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.tags, self.kind = nn.Embedding(9, 4), nn.Linear(4, 3), nn.Linear(4, 2)

    def forward(self, ids, ids_mask):
        return {"tag": self.tags(self.words(ids)), "kind": self.kind((self.words(ids) * ids_mask[..., None]).sum(1))}


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    "loss", [None, nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5, 0.2])), nn.CrossEntropyLoss(reduction="sum")]
)
def test_micro_batches_of_unequal_rows_give_the_whole_minibatchs_step(loss, weights):
    random, shapes = np.random.default_rng(0), []
    ids = [random.integers(1, 9, random.integers(1, 12)) for _ in range(40)]
    tags = [np.where(random.random(len(row)) < (0.3 if len(row) > 3 else 1), -100, row % 3) for row in ids]
    tags[0][0] = 1
    table = {"ids": ids, "tags": tags, "kind": np.arange(40) % 2, "w": np.arange(40) % 3 + 1}

    def fit(size):
        module, losses = Tokens(), {"tag": loss, "kind": None}
        module.words.register_forward_pre_hook(lambda layer, given: shapes.append(given[0].shape) and None)
        model = TorchModel(module, loss=losses, task="classification", micro_batch_size=size)
        columns = {"features": {"ids": "ids"}, "label": {"tag": "tags", "kind": "kind"}, "sample_weight": weights}
        return wrapper(optimizer=st.SGD(learning_rate=0.05), **ONE).fit(model, table, epochs=2, **columns)

    whole, parts = fit(None), fit(3)
    assert_same(parts, whole.to_torch(), Tokens())
    assert parts.history[-1]["loss"] == pytest.approx(whole.history[-1]["loss"], rel=1e-5)
    assert shapes[-1][0] == 1 and shapes[-1][1] < shapes[-8][1]  # The shortest row runs last, without padding.


def test_micro_batches_are_refused_for_a_loss_that_they_would_change():
    def summed(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels, reduction="sum")

    with pytest.raises(st.DataError, match="micro_batch_size would change the loss"):
        wrapper().fit(TorchModel(net(), loss=summed, task="classification", micro_batch_size=2), (X, Y))


@pytest.mark.parametrize("size", [1, 4])
def test_micro_batches_are_refused_for_class_weights_that_the_first_rows_do_not_show(size):
    def weighted(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels, weight=torch.tensor([1.0, 8, 8]))

    labels = np.where(np.arange(60) % 5 == 4, np.arange(60) % 2 + 1, 0)
    with pytest.raises(st.DataError, match=r"micro_batch_size would change the loss.*class_weight"):
        wrapper().fit(TorchModel(net(), loss=weighted, task="classification", micro_batch_size=size), (X, labels))


def test_a_loss_with_noise_in_it_may_run_in_micro_batches():
    def noisy(outputs, labels):
        return nn.functional.cross_entropy(outputs + torch.randn_like(outputs), labels)

    fitted = wrapper().fit(TorchModel(net(), loss=noisy, task="classification", micro_batch_size=4), (X, Y), epochs=9)
    assert fitted.history[-1]["loss"] < fitted.history[0]["loss"]


def test_a_schedulers_class_is_not_given_the_number_of_steps_for_another_parameter():
    with pytest.raises(TypeError, match="may not be the number of steps"):
        TorchOptimizer(optim.SGD(net().parameters()), scheduler=optim.lr_scheduler.ExponentialLR)


def test_two_parameters_that_get_one_gradient_each_take_their_own_step():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other = nn.Parameter(torch.zeros(12)), nn.Parameter(torch.zeros(12))

        def forward(self, x):
            return x @ (self.one.view(4, 3) + self.other.view(4, 3))

    optimizer = st.SGD(learning_rate=1.0, clip_norm=0.01)
    fitted = wrapper(num_workers=1, batch_size=60, optimizer=optimizer).fit(TorchModel(Twins()), (X, Y), epochs=1)
    assert np.linalg.norm(fitted.flat_parameters) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.AdamW, {"amsgrad": True}),
        (optim.AdamW, {"fused": True}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (optim.SGD, {}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
        (optim.RAdam, {}),
        (optim.Adamax, {}),
    ],
)
def test_torchs_optimizers_follow_a_plain_loop_across_rounds(kind, settings):
    optimizer = by_group(module := net(), kind, **settings)
    fitted = wrapper(optimizer=optimizer, **ONE).fit(TorchModel(module), (X, Y), epochs=2)
    assert fitted.config["optimizer"] == f"<{kind.__name__}>" and len(fitted.rounds) == 4
    assert_same(fitted, plain(module, optimizer))


def one_cycle(optimizer, steps):
    return lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02, 0.03, 0.04], steps)


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    ("make", "interval"),
    [
        (one_cycle, None),
        (warm_then_cosine, "step"),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 12), "step"),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.3), "epoch"),
    ],
)
def test_schedulers_follow_a_plain_loop(make, interval, as_function):
    optimizer = by_group(module := net())
    scheduler = make(optimizer, 12) if make is one_cycle else make(optimizer)
    given = (by_group, make) if as_function else (optimizer, scheduler)
    own = TorchOptimizer(given[0], scheduler=given[1], interval=interval, clip_norm=0.5)
    fitted = wrapper(optimizer=own, **ONE).fit(TorchModel(net if as_function else module), (X, Y), epochs=2)
    assert fitted.rounds[0]["learning_rate"] == pytest.approx(optimizer.param_groups[0]["lr"])
    assert_same(fitted, plain(module, optimizer, **{f"after_{interval or 'step'}": scheduler}, clip=0.5))


def test_parameters_outside_the_optimizer_stay_and_a_subclass_keeps_its_settings():
    class Sign(optim.Optimizer):
        def __init__(self, params, lr, stretch=1.0):
            super().__init__(params, {"lr": lr})
            self.stretch = stretch

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for weights in group["params"]:
                    weights -= group["lr"] * self.stretch * weights.grad.tanh()

    optimizer = Sign((module := net())[3].parameters(), 0.01, stretch=3.0)
    fitted = wrapper(optimizer=optimizer, **ONE).fit(TorchModel(module), (X, Y), epochs=2)
    assert_same(fitted, plain(module, optimizer))
    assert torch.equal(fitted.to_torch()[0].weight, net()[0].weight)


@pytest.mark.parametrize("kind", [optim.NAdam, optim.Adafactor])
def test_a_state_that_cannot_be_averaged_is_refused_or_restarted(kind):
    optimizer = kind((module := net()).parameters(), lr=0.01)
    with pytest.raises(ValueError, match=f"{kind.__name__} keeps a state .* average_optimizer_state=False"):
        wrapper(optimizer=optimizer).fit(TorchModel(module), (X, Y))
    trainer = wrapper(optimizer=optimizer, num_workers=1, shuffle_limit=0, average_optimizer_state=False)
    fitted = trainer.fit(TorchModel(module), (X, Y), epochs=2)

    class Restart:
        step = optimizer.state.clear

    assert_same(fitted, plain(module, optimizer, after_epoch=Restart))


def test_a_fit_with_a_torch_optimizer_resumes_and_trains_on(tmp_path):
    def fit(peak=0.05, callbacks=(), **arguments):
        optimizer = TorchOptimizer(by_group, scheduler=lambda own, steps: lr_scheduler.OneCycleLR(own, peak, steps))
        trainer = wrapper(optimizer=optimizer, averaging_frequency=2, callbacks=list(callbacks), checkpoint_every=1)
        return trainer.fit(arguments.pop("start", TorchModel(net)), (X, Y), epochs=3, **arguments)

    with pytest.raises(SystemError, match="injected"):
        fit(callbacks=[Crash(4)], checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="the checksum of its groups and rates was"):
        fit(0.1, checkpoint_dir=tmp_path, resume=True)
    resumed = fit(checkpoint_dir=tmp_path, resume=True)
    np.testing.assert_array_equal(resumed.flat_parameters, fit().flat_parameters)
    assert fit(start=resumed).evaluate((X, Y))["loss"] < resumed.evaluate((X, Y))["loss"]


def stepped(optimizer):
    plain(nn.Sequential(), optimizer, loss=lambda *_: sum(own.sum() for own in optimizer.param_groups[0]["params"]))
    return optimizer


def with_scheduler(optimizer):
    lr_scheduler.StepLR(optimizer, 1)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda module: by_group(copy.deepcopy(module)), "not those of the module that trains"),
        (lambda module: stepped(by_group(module)), "has taken steps already"),
        (lambda module: with_scheduler(by_group(module)), "has a scheduler. Pass both"),
        (lambda module: optim.LBFGS(module.parameters()), "LBFGS failed on a step"),
        (lambda module: TorchOptimizer(optim.Adam), "or a function such as lambda module"),
        (lambda module: TorchOptimizer(by_group, scheduler=warm_then_cosine), 'Pass interval="step" or'),
        (lambda module: TorchOptimizer(by_group, scheduler=lambda own, _: one_cycle(own, 3)), "failed after 4 of"),
        (
            lambda module: TorchOptimizer(by_group, scheduler=lr_scheduler.ReduceLROnPlateau, interval="epoch"),
            "ReduceLROnPlateau needs a metric",
        ),
        (lambda module: st.Adam(groups=[st.ParameterGroup("bias", weight_decay=0)]), "'bias' in groups matches none"),
        (lambda module: st.Rprop(groups=GROUPS), "Leave rate_factor out"),
    ],
)
def test_an_optimizer_that_would_not_train_as_written_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wrapper(optimizer=make(module := net())).fit(TorchModel(module), (X, Y), epochs=3)


def test_a_built_in_model_takes_neither_groups_nor_a_torch_optimizer():
    with pytest.raises(ValueError, match="groups is for a module's parameters"):
        wrapper(optimizer=st.Adam(groups=GROUPS)).fit(st.MLPClassifier(), (X, Y))
    with pytest.raises(TypeError, match="A torch optimizer trains a TorchModel"):
        wrapper(optimizer=by_group(net())).fit(st.MLPClassifier(), (X, Y))


@pytest.mark.spark
@pytest.mark.parametrize("exchange", ["tree", "allreduce"])
def test_on_spark_the_averaged_state_of_torchs_adamw_gives_the_model_of_our_own(spark, exchange):
    frame = spark.createDataFrame([(x.tolist(), int(y)) for x, y in zip(X, Y, strict=True)], ["features", "label"])
    ours = st.AdamW(learning_rate=0.01, weight_decay=0.1, groups=GROUPS)
    fits = [
        master(optimizer=optimizer, batch_size=10, averaging_frequency=2, exchange=exchange).fit(
            TorchModel(net), frame, epochs=2
        )
        for optimizer in (TorchOptimizer(by_group), ours)
    ]
    assert_same(fits[0], fits[1].to_torch())
