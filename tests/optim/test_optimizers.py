import tracemalloc

import numpy as np
import pytest
import torch

import sparktrain as st
from sparktrain.optim.base import SparseGradient, Updater

PAIRS = [
    (st.SGD(learning_rate=0.1), torch.optim.SGD, {}),
    (st.SGD(learning_rate=0.1, momentum=0.9, weight_decay=0.1), torch.optim.SGD, {"momentum": 0.9}),
    (st.SGD(learning_rate=0.1, momentum=0.8, nesterov=True), torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    (st.Adam(), torch.optim.Adam, {}),
    (
        st.Adam(learning_rate=0.02, beta1=0.8, beta2=0.9, epsilon=0.1, weight_decay=0.1, clip_norm=2.0),
        torch.optim.Adam,
        {"betas": (0.8, 0.9), "eps": 0.1},
    ),
    (st.AdamW(learning_rate=0.02, weight_decay=0.3), torch.optim.AdamW, {}),
    (st.RMSProp(learning_rate=0.01, alpha=0.9, weight_decay=0.05), torch.optim.RMSprop, {"alpha": 0.9}),
    (st.AdaGrad(learning_rate=0.1, clip_norm=1.0), torch.optim.Adagrad, {}),
]
ALL = [ours for ours, _, _ in PAIRS] + [st.Rprop()]


def updater_for(optimizer, parameters):
    return Updater(optimizer, parameters, optimizer.initial_state(parameters))


@pytest.mark.parametrize(("ours", "kind", "settings"), PAIRS)
def test_matches_pytorch(ours, kind, settings):
    random = np.random.default_rng(0)
    updater = updater_for(ours, random.normal(size=20).astype(np.float32))
    reference = torch.tensor(updater.parameters, requires_grad=True)
    theirs = kind([reference], lr=ours.learning_rate, weight_decay=ours.weight_decay, **settings)
    for count in range(1, 71):
        gradient = (random.normal(size=20) * np.logspace(-4, 0.5, 20)).astype(np.float32)
        reference.grad = torch.tensor(gradient)
        if ours.clip_norm:
            torch.nn.utils.clip_grad_norm_([reference], ours.clip_norm)
        theirs.step()
        updater.step(gradient, ours.learning_rate, count)
        np.testing.assert_allclose(updater.parameters, reference.detach(), rtol=2e-5, atol=2e-5)


def test_rprop_follows_the_worked_example():
    updater, seen = updater_for(st.Rprop(), np.zeros(1, np.float32)), []
    for count, gradient in enumerate([1, 1, -1, 0, 1], start=1):
        updater.step(np.float32([gradient]), 0.01, count)
        seen.append(updater.parameters[0])
    np.testing.assert_allclose(seen, [-0.01, -0.0205, -0.0121, -0.0121, -0.0205], rtol=1e-5)


def test_rprop_keeps_its_steps_within_the_limits():
    updater = updater_for(st.Rprop(min_learning_rate=0.005, max_learning_rate=0.02), np.zeros(2, np.float32))
    for count in range(1, 40):
        updater.step(np.float32([1, (-1) ** count]), 0.01, count)
    np.testing.assert_allclose(updater.state[0], [0.02, 0.005])


@pytest.mark.parametrize("optimizer", ALL)
def test_a_step_allocates_nothing_of_the_models_size(optimizer):
    updater, gradient = updater_for(optimizer, np.ones(500_000, np.float32)), np.ones(500_000, np.float32)
    tracemalloc.start()
    updater.step(gradient, 0.1, 32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("optimizer", ALL)
def test_a_sparse_step_equals_the_dense_one_on_a_fixed_set_of_entries(optimizer):
    dense, sparse = (updater_for(optimizer, np.linspace(-1, 1, 9, dtype=np.float32)) for _ in range(2))
    indices, random = np.array([1, 4, 8]), np.random.default_rng(0)
    for count in range(1, 6):
        gradient = np.zeros(9, np.float32)
        gradient[indices] = random.normal(size=3)
        sparse.step(SparseGradient(gradient[indices], indices, np.ones_like(indices)), 0.1, count)
        dense.step(gradient, 0.1, count)
    np.testing.assert_allclose(sparse.parameters, dense.parameters, rtol=1e-6)


def test_an_idle_moving_average_reaches_zero_and_not_a_denormal():
    updater = updater_for(st.Adam(), np.zeros(1, np.float32))
    for count in range(1, 1500):
        updater.step(np.float32([count == 1]), 0.001, count)
    assert updater.state[0, 0] == 0


@pytest.mark.filterwarnings("ignore:overflow")
def test_clipping_survives_a_norm_that_overflows():
    updater = updater_for(st.SGD(clip_norm=5.0), np.zeros(2, np.float32))
    updater.step(np.float32([3e30, 4e30]), 1.0, 1)
    np.testing.assert_allclose(updater.parameters, [-3, -4], rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "make_reference"),
    [
        (st.CosineDecay(0.5, final=0.1), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 20, eta_min=0.1)),
        (st.StepDecay(0.5, every=6, factor=0.3), lambda o: torch.optim.lr_scheduler.StepLR(o, 6, 0.3)),
        (st.ExponentialDecay(0.5, every=2, factor=0.81), lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.9)),
        (st.LinearDecay(0.5), lambda o: torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.0, 20)),
        (st.WarmUp(0.5, steps=5), lambda o: torch.optim.lr_scheduler.LinearLR(o, 0.2, 1.0, 4)),
    ],
)
def test_schedules_match_pytorch(schedule, make_reference):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    reference = make_reference(optimizer)
    for step in range(20):
        assert schedule(step, 20) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_a_schedule_after_a_warm_up_gets_the_remaining_steps():
    schedule = st.WarmUp(st.LinearDecay(1.0), fraction=0.2)
    assert [schedule(step, 10) for step in (0, 1, 2, 6, 9)] == pytest.approx([0.5, 1, 1, 0.5, 0.125])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: st.Adam(learning_rate=-1), "learning_rate"),
        (lambda: st.Adam(learning_rate=float("nan")), "learning_rate"),
        (lambda: st.Adam(beta2=1), "beta2"),
        (lambda: st.SGD(momentum="high"), "momentum"),
        (lambda: st.SGD(clip_norm=0), "clip_norm"),
        (lambda: st.Rprop(learning_rate=st.CosineDecay(0.1)), "no schedule"),
        (lambda: st.StepDecay(0.1, every=0), "every"),
    ],
)
def test_impossible_settings_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
