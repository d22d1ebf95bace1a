from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from support import fit_encoder

import sparktrain as st
from sparktrain.data.indexing import ranges
from sparktrain.data.loader import ShardLoader
from sparktrain.data.shards.order import WINDOW_ROWS, ShuffledOrder
from sparktrain.data.shards.scratch import PLAIN, Cipher, Spool
from sparktrain.data.shards.shard import Shard, ShardWriter
from sparktrain.data.shards.splitting import Dealer
from sparktrain.kernels import library
from sparktrain.veles.hold_out import HoldOutByPlace


@pytest.mark.parametrize("rows", [0, 1, 5, 513, WINDOW_ROWS, 3 * WINDOW_ROWS + 17])
def test_the_order_is_one_permutation_however_it_is_read(rows):
    def order():
        return ShuffledOrder(rows, seed=1, shuffle=2, worker=3)

    whole = order().between(0, rows)
    np.testing.assert_array_equal(np.sort(whole), np.arange(rows))
    for start, stop in np.sort(np.random.default_rng(0).integers(rows + 1, size=(5, 2))):
        np.testing.assert_array_equal(order().between(start, stop), whole[start:stop])


def test_any_stretch_of_a_huge_sorted_shard_is_a_fair_sample():
    rows = 10**10  # A whole permutation would need 80 GB.
    stretch = ShuffledOrder(rows, seed=0, shuffle=1, worker=0).between(rows // 3, rows // 3 + 5000)
    assert np.bincount(stretch * 10 // rows).min() > 400


@pytest.fixture(params=["mapped", "streamed"])
def reading(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("sparktrain.data.shards.file_array.LARGEST_MAPPED_BYTES", 0)
        monkeypatch.setattr("sparktrain.data.shards.file_array._LARGEST_GAP_BYTES", 30)


def written(folder, whole, edges, cipher=PLAIN):
    writer = ShardWriter(folder, cipher)
    for start, stop in reversed(list(pairwise(edges))):
        writer.add((start,), whole[start:stop])
    writer.close()
    return Shard(folder, cipher)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("encrypts", [False, True])
def test_any_rows_can_be_read(tmp_path, as_matrix, encrypts, reading):
    random = np.random.default_rng(0)
    x = (random.normal(size=(200, 3)) * (random.random((200, 3)) < 0.4)).astype(np.float32)
    shard = written(
        tmp_path / "shard", st.DataSet(as_matrix(x), np.arange(200)), [0, 7, 90, 200], Cipher.new(encrypts=encrypts)
    )
    for size in (0, 1, 1, 1, 5, 30, 400):
        rows = random.integers(200, size=size)
        shard.prefetch(rows, np.minimum(200 - rows, size))
        np.testing.assert_array_equal(sparse.csr_array(shard[rows].features).toarray(), x[rows])
        np.testing.assert_array_equal(shard[rows].labels, rows)


@pytest.mark.parametrize("dtype", ["?", "u2", "f4", "i8"])
@pytest.mark.parametrize("compiled", [False, True])
def test_any_runs_of_an_encrypted_stream_can_be_decrypted(dtype, compiled):
    whole, cipher = np.random.default_rng(0).integers(3, size=(50, 3, 1)).astype(dtype), Cipher.new(encrypts=True)
    stream = cipher.stream(nonce := cipher.new_nonce())
    encrypted = np.frombuffer(stream(whole[:7].tobytes()) + stream(whole[7:].tobytes()), dtype).reshape(whole.shape)
    starts, lengths = np.array([49, 0, 13, 13, 50]), np.array([1, 30, 0, 2, 0])
    rows = encrypted[ranges(starts, lengths)]
    with library.using(compiled and library.obstacle(waits=True) is None):
        cipher.decrypt_runs(nonce, rows, starts, lengths)
    assert rows.tobytes() == whole[ranges(starts, lengths)].tobytes()


def test_encrypted_files_show_no_value_and_share_no_keystream(tmp_path):
    cipher, zeros = Cipher.new(encrypts=True), st.DataSet(np.zeros((64, 1), np.float32), np.zeros(64, np.float32))
    for name in "ab":
        written(tmp_path / name, zeros, [0, 32, 64], cipher)
    with open(tmp_path / "spool", "w+b") as file:
        spool = Spool(file, cipher)
        assert list(map(spool.read, [spool.add(bytes(256)), spool.add(bytes(256))])) == [bytes(256)] * 2
    files = [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()]
    stretches = [data[at : at + 8] for data in files for at in range(len(data) - 8)]
    assert len(set(stretches)) == len(stretches) > 1500


@pytest.mark.parametrize("shuffles", [0, 1])
def test_the_disk_is_asked_for_each_row_before_it_is_read(tmp_path, monkeypatch, shuffles):
    monkeypatch.setattr("sparktrain.data.shards.file_array.LARGEST_MAPPED_BYTES", 0)
    monkeypatch.setattr("sparktrain.data.shards.file_array._LARGEST_GAP_BYTES", 0)
    monkeypatch.setattr("sparktrain.data.loader._BYTES_AHEAD", 2**18)
    monkeypatch.setattr("sparktrain.data.loader._VALUES_IN_A_STREAMED_FETCH", 2**15)
    rows, writer = 5 * WINDOW_ROWS, ShardWriter(tmp_path / "shard")
    for key, block in zip([2, 0, 1], np.split(np.arange(rows), [50_001, 50_004]), strict=True):
        writer.add((key,), st.DataSet(np.ones((len(block), 6), np.float32), block))  # The label is the row's place.
    writer.close()
    shard, is_hinted, shares = Shard(tmp_path / "shard"), np.zeros(rows, bool), []
    shard._files["1.whole.values"].prefetch = lambda starts, lengths: np.put(is_hinted, ranges(starts, lengths), True)
    for minibatch in ShardLoader({"train": shard}, batch_size=1000, shuffle_limit=shuffles).minibatches("train"):
        assert is_hinted[minibatch.labels].all()
        shares.append(is_hinted.mean())
        assert is_hinted.sum() >= min(1000 * len(shares) + 2**18 // 32, rows)
    assert shares[0] < 0.25


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_checksums_follow_the_rows_and_not_the_batching(tmp_path, as_matrix):
    x, y = np.float32([[1, 0], [0, 1], [0, 0], [2, 3]]), np.arange(4)
    cases = [(x, y, [0, 4]), (x, y, [0, 1, 3, 4]), (x[::-1], y[::-1], [0, 4]), (-x, y, [0, 4]), (x, y[::-1], [0, 4])]
    first, *others = (
        written(tmp_path / str(case), st.DataSet(as_matrix(x), y), edges).checksums
        for case, (x, y, edges) in enumerate(cases)
    )
    differing = [{name for name in first if first[name] != other[name]} for other in others]
    assert differing == [set(), {"order"}, {"features", "rows", "order"}, {"rows", "order"}]


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_a_shard_serves_rows_in_the_order_of_their_keys(tmp_path, as_matrix, reading):
    random = np.random.default_rng(0)
    x = (random.normal(size=(30, 7)) * (random.random((30, 7)) < 0.3)).astype(np.float32)
    x[10:12] = 0
    whole = st.DataSet(as_matrix(x), np.arange(30), random.random(30, np.float32))
    writer = ShardWriter(tmp_path / "shard")
    for start, stop in [(10, 12), (12, 30), (0, 10)]:
        writer.add((0, start), whole[start:stop])
    writer.close()

    rows = random.permutation(30)
    got = Shard(tmp_path / "shard")[rows]
    np.testing.assert_array_equal(sparse.csr_array(got.features).toarray(), x[rows])
    np.testing.assert_array_equal(got.labels, rows)
    np.testing.assert_array_equal(got.weights, whole.weights[rows])


def dealt(batches, workers):
    dealer, owners = Dealer(workers, seed=0, partition=0), []
    for rows in batches:
        owners.append(np.full(rows, -1))
        for worker, chosen in dealer.deal(rows):
            owners[-1][chosen] = worker
    return np.concatenate(owners)


def test_dealing_is_even_ignores_the_batching_and_breaks_up_periodic_rows():
    owners = dealt([4000], 4)
    np.testing.assert_array_equal(owners, dealt([1, 998, 0, 3001], 4))
    assert np.bincount(owners).tolist() == [1000] * 4
    assert np.bincount(owners[::4]).min() > 200


@pytest.mark.parametrize("ratio", [0.1, 0.25, 0.37, 0.9])
def test_holding_out_takes_the_ratio_of_each_class_and_ignores_the_batching(ratio):
    labels = pa.array(np.random.default_rng(0).choice(["a", "b", "c"], 5000, p=[0.9, 0.09, 0.01]))
    picked = HoldOutByPlace(ratio, seed=0).pick(labels, 5000)
    in_parts = HoldOutByPlace(ratio, seed=0)
    np.testing.assert_array_equal(picked, [*in_parts.pick(labels[:77], 77), *in_parts.pick(labels[77:], 4923)])
    for value in "abc":
        mine = picked[np.asarray(labels) == value]
        assert abs(mine.sum() - ratio * len(mine)) <= 1
        assert not mine[0]


def test_categories_take_two_bytes_each_and_come_back_as_flags(tmp_path, reading):
    random = np.random.default_rng(0)
    shop, size = random.integers(60, size=500), random.normal(size=500)
    encoder, batch = fit_encoder({"shop": [f"{each:02}" for each in shop], "size": size, "label": shop % 2})
    batch = batch.set_column(0, "shop", pa.array(["unseen", *batch["shop"].to_pylist()[1:]]))
    flags, codes = (encoder.encode(encoder.read(batch), for_training=True, for_shard=each) for each in (False, True))
    writer = ShardWriter(tmp_path / "codes")
    writer.add((0,), codes)
    writer.close()
    shard, rows = Shard(tmp_path / "codes"), np.r_[0, random.integers(500, size=50)]
    places = [np.flatnonzero(row[:60]).tolist() for row in shard[np.arange(500)].features]
    assert places[0] == [] and len({(*own, each) for own, each in zip(places[1:], shop[1:], strict=True)}) == 60
    assert sorted(set(map(tuple, places[1:]))) == [(place,) for place in range(60)]
    np.testing.assert_array_equal(shard[rows].features, flags.features[rows])
    assert sum(file.stat().st_size for file in tmp_path.glob("codes/0.*")) == 500 * (2 + 4)
    as_flags = written(tmp_path / "flags", flags, [0, 200, 500])
    assert (shard.checksums, shard.dense_bytes) == (as_flags.checksums, as_flags.dense_bytes)  # Checkpoints hold them.
