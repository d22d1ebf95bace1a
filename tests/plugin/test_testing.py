import numpy as np
import pytest
import torch
from scipy import sparse
from support import blobs, run_python

import sparktrain as st
from sparktrain.testing import check_gradient, run_hook
from sparktrain.torch import TorchModel

X, Y = blobs(12, classes=3)


class Mask(st.TrainingHook):
    steps = 0

    def pre_update(self, minibatch, model):
        minibatch.features[:, 0] = 0

    def post_update(self, minibatch, model):
        self.steps += 1


def test_a_hook_runs_around_one_real_step_on_copies():
    hook, rows = Mask(), st.DataSet(X.copy(), Y % 2)
    run = run_hook(hook, rows)
    assert (hook.steps, run.hook.steps) == (0, 1)
    assert rows.features[:, 0].all()
    masked = np.c_[np.zeros(len(X)), X[:, 1:], np.ones(len(X))]
    np.testing.assert_allclose(run.model.flat_parameters, -0.1 * (0.5 - Y % 2) @ masked / len(X), atol=1e-6)
    assert run.loss == pytest.approx(np.log(2))
    assert not run.parameters_before.any()


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (st.MLPClassifier(l2=0.1), st.DataSet(X, Y, np.arange(12))),
        (st.MLPRegressor(activation="tanh"), st.DataSet(X, X[:, :2])),
        (st.LinearSVC(), st.DataSet(sparse.csr_array(X), Y)),
        (TorchModel(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 3))), st.DataSet(X, Y)),
        (TorchModel(torch.nn.Linear(4, 3)), st.MultiDataSet({"input": X}, {"kind": Y})),
    ],
)
def test_right_gradients_pass(model, rows):
    assert check_gradient(model, rows) < 0.01


def test_a_wrong_backward_is_named():
    class Halved(torch.nn.Module):
        def forward(self, x):
            return (x + x.detach()) / 2

    module = torch.nn.Sequential(torch.nn.Linear(4, 5), Halved(), torch.nn.Linear(5, 3))
    with pytest.raises(AssertionError, match=r"gradient of 0\.(weight|bias) differs"):
        check_gradient(TorchModel(module), st.DataSet(X, Y))


def test_a_suite_that_does_not_use_the_plugin_imports_nothing_and_keeps_its_own_fixture(tmp_path):
    (tmp_path / "test_theirs.py").write_text("""
import sys, pytest

@pytest.fixture
def spark():
    return "theirs"

def test_it(spark, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("sparktrain")
    assert spark == "theirs" and not {"sparktrain", "pyspark", "numpy"} & set(sys.modules)
""")
    assert "1 passed" in run_python("-m", "pytest", cwd=tmp_path).stdout


def test_the_fixture_borrows_a_suites_own_session_and_leaves_it_running(spark):
    import pytest_sparktrain

    assert list(pytest_sparktrain.sparktrain_spark.__wrapped__()) == [spark]
    assert spark.range(2).count() == 2
