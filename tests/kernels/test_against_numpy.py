"""Each kernel gives the very bits of its NumPy form, which other tests hold against independent references."""

import importlib
from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from support import blobs, wrapper

import sparktrain as st
from sparktrain.algorithms.parameter_server.key_table import KeyTable
from sparktrain.algorithms.parameter_server.sharding import Sharding
from sparktrain.data import indexing
from sparktrain.data.heads.classes import ClassLabels
from sparktrain.data.shards import row_hashes
from sparktrain.data.statistics import Moments
from sparktrain.data.vocabulary import digests_of
from sparktrain.kernels import library, means
from sparktrain.kernels.kernel import Kernel
from sparktrain.models.signature import Signature
from sparktrain.paramserver import FTRL

X, Y = blobs(300, width=37, classes=3)
SPARSE = sparse.csr_array(sparse.random(300, 5000, density=0.002, dtype=np.float32, random_state=0))
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "amount": np.where(RANDOM.random(300) < 0.1, np.nan, RANDOM.lognormal(size=300)),
        "city": RANDOM.choice(["Graz", "Linz", "Wels", None], 300),
        "age": X[:, 0].astype(float),
        "plan": RANDOM.choice(list("abcdefg"), 300),
        "label": Y,
    }
)
MLP = st.MLPClassifier(hidden_layer_sizes=[19, 1, 8])
OPTIMIZERS = [
    (st.Adam(weight_decay=0.01), "adam"),
    (st.AdamW(clip_norm=0.5), "adam"),
    (st.RMSProp(weight_decay=0.01), "root_of_squares"),
    (st.AdaGrad(), "root_of_squares"),
    (st.SGD(), "momentum"),
    (st.SGD(momentum=0.9, weight_decay=0.01), "momentum"),
    (st.SGD(momentum=0.5, nesterov=True), "momentum"),
]
FITS = {
    "add_bias_and_relu back_through_relu": (X, Y),
    "add_weighted divide_and_round column_moments hash_rows": blobs(299, width=300),
    "expand_codes group_moments scramble hash_numbers hash_strings tally": TABLE,
    "rank take_runs hash_sparse_rows": (SPARSE, Y),
}
OF_MEMBERS = "add_rows activate_members back_through_members"
OF_KNOTS = "between_knots vectors_at_knots back_through_knots"
OF_IDS = "search_hashes multiply_pairs back_through_pairs"
OF_SERVERS = "divide find enter copy_rows ftrl_weights ftrl_advance"


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels that did their work."""
    assert library.obstacle(waits=True) is None
    names, call = set(), Kernel.__call__

    def noting(kernel, *arguments):
        if did := call(kernel, *arguments):
            names.add(kernel.name)
        return did

    monkeypatch.setattr(Kernel, "__call__", noting)
    return names


def assert_same_fits(ran, kernels, data, model=MLP, **options):
    def fit(kernels):
        return wrapper(kernels=kernels, averaging_frequency=4, **options).fit(model, data, epochs=3, validation=0.1)

    expected = fit("numpy")
    assert not ran
    fitted = fit("numba")
    assert ran >= set(kernels.split())
    assert fitted.flat_parameters.tobytes() == expected.flat_parameters.tobytes()
    assert fitted.history == expected.history
    assert (fitted.config["kernels"], expected.config["kernels"]) == ("numba", "numpy")


def assert_same(compute):
    expected = compute()
    with library.using():
        np.testing.assert_equal(compute(), expected)


def test_these_tests_name_every_kernel():
    modules = [importlib.import_module(f"sparktrain.kernels.{name}") for name in library.MODULES]
    every = {each.name for module in modules for each in vars(module).values() if isinstance(each, Kernel)}
    assert every == set(
        " ".join([*FITS, OF_MEMBERS, OF_KNOTS, OF_IDS, OF_SERVERS, *(name for _, name in OPTIMIZERS)]).split()
    )


@pytest.mark.parametrize("kernels", FITS)
def test_a_fit_is_the_same(ran, kernels):
    assert_same_fits(ran, kernels, FITS[kernels])


@pytest.mark.parametrize("x", [X, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(("optimizer", "kernel"), OPTIMIZERS)
def test_each_optimizer_is_the_same(ran, optimizer, kernel, x):
    assert_same_fits(ran, kernel, (x, Y), optimizer=optimizer)


@pytest.mark.parametrize(("data", "members"), [(TABLE, 3), ((SPARSE, Y), 1)], ids=["dense", "sparse"])
def test_an_ensemble_is_the_same(ran, data, members):
    model = st.TabularClassifier(hidden_layer_sizes=[19, 1, 8], embedding_size=5, ensemble_size=members, dropout=0.1)
    assert_same_fits(ran, OF_MEMBERS, data, model, batch_size=50)


def test_members_that_share_a_network_are_the_same(ran, monkeypatch):
    monkeypatch.setattr("sparktrain.models.tabular.architecture.SMALL", 10)  # So that this table counts as large.
    model = st.TabularClassifier(hidden_layer_sizes=[8], embedding_size=5, ensemble_size=3, dropout=0.1)
    assert_same_fits(ran, OF_MEMBERS, TABLE, model, batch_size=50)


@pytest.mark.parametrize("size", [2, 4, 8, 21])
def test_numbers_and_ids_get_the_same_embeddings(ran, size):
    random = np.random.default_rng(0)
    ids = {name: random.integers(1500, size=3000).astype(str) for name in ("user", "item")}
    rows = pd.concat([TABLE] * 10, ignore_index=True).assign(**ids, steps=random.integers(3, size=3000), constant=1.0)
    model = st.TabularClassifier(hidden_layer_sizes=[8], embedding_size=size, ensemble_size=1)
    assert_same_fits(ran, f"{OF_KNOTS} {OF_IDS}", rows, model, batch_size=500)


def test_strings_of_any_length_and_odd_numbers_get_the_same_hashes(ran):
    strings = pa.array(["skipped", *(("aé\0" * 9)[:length] for length in range(27)), None])[1:]
    numbers = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 5e-324, -1.5])
    assert_same(lambda: (digests_of(strings), row_hashes.cells(numbers)))
    assert len(set(digests_of(strings))) == len(strings) and ran >= {"hash_strings", "hash_numbers"}


def test_a_subclass_keeps_its_own_rule(ran):
    @dataclass(frozen=True, kw_only=True)
    class SignAdam(st.Adam):
        def direction(self, gradient, state, step):
            gradient[:] = step.rate * np.sign(gradient)

    assert_same_fits(ran, "add_weighted", (X, Y), optimizer=SignAdam())
    assert "adam" not in ran


def test_servers_keep_and_update_the_same_weights(ran):
    def serve():
        random, table, updater = np.random.default_rng(0), KeyTable(3), FTRL(l1=0.01, l2=0.1)
        sharding, seen = Sharding(kind="hash", servers=3, keys=2**31), []
        updater.open(0, 2**31)
        for size in (0, 1, 700, 5000, 30):
            keys = np.unique(random.zipf(1.2, size) * 7919 % 2**31)
            numbers = table.find(keys)
            seen += [sharding.divide(keys.astype(np.int32)), numbers.copy(), updater.handle_pull(keys)]
            table.write(keys, numbers, table.read(numbers) + random.normal(size=(len(keys), 3)))
            updater.handle_push(keys, random.normal(size=len(keys)))
        return seen, table.keys, table.rows

    assert_same(serve)
    assert ran >= set(OF_SERVERS.split())


@pytest.mark.parametrize("keys", [[], [0], [0, 0], [2**31 - 1, 0, 2**11, 2**22, 2**31 - 1], RANDOM.zipf(1.1, 999)])
def test_ranking_is_numpys_unique(ran, keys):
    keys = (np.array(keys, np.int64) % 2**31).astype(np.int32)
    with library.using():
        np.testing.assert_equal(indexing.distinct(keys), np.unique(keys, return_inverse=True))
    assert ran == {"rank"}


@pytest.mark.parametrize("odd", [np.nan, np.inf, -0.0, 3e38, 1e-45])
def test_odd_numbers_give_the_same_moments_and_gradients(ran, odd):
    x = X[:20].copy()
    x[3:5, 2] = odd
    network = st.MLPClassifier(hidden_layer_sizes=[9]).build(Signature.of_numbers(37, ClassLabels.numbered(3)))
    network.initialize(np.random.default_rng(0))
    with np.errstate(all="ignore"):
        assert_same(lambda: astuple(Moments.of(x)))
        assert_same(lambda: [np.copy(each) for each in network.loss_and_gradient(st.DataSet(x, Y[:20]))])


def test_a_label_that_a_hook_put_out_of_range_raises_as_in_numpy(ran):
    class Spoil(st.TrainingHook):
        def pre_update(self, minibatch, model):
            minibatch.labels[0] = 10**9

    with pytest.raises(IndexError):
        wrapper(kernels="numba", hooks=[Spoil()]).fit(MLP, (X, Y), epochs=1)


def test_a_kernel_declines_an_array_that_it_would_misread(ran):
    total, values, fixed = np.zeros(4), np.ones(4, np.float32), np.zeros(4)
    fixed.flags.writeable = False
    wrong = [(total, np.ones(4)), (total, np.ones(8, np.float32)[::2]), (total, values[:3]), (fixed, values)]
    assert not means.add_weighted(total, values, 2.0, True)
    with library.using():
        assert not any(means.add_weighted(*each, 2.0, True) for each in wrong)
        assert not total.any()
        assert means.add_weighted(total, values, 2.0, True)
    assert total.tolist() == [2] * 4
