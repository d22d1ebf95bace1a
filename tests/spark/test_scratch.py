"""The files that a fit keeps on an executor."""

from scratch_files import files_of_a_fit
from support import assert_large_state_trains_as_on_threads, master

from sparktrain.spark import parcels


def test_without_encryption_they_are_plain_and_private(spark):
    _, plain = files_of_a_fit(spark, master, exchange="tree")
    assert plain >= {"0.codes.values", "layout", "contents", "0-0.npy"}


def test_in_local_mode_a_large_state_goes_through_private_files_at_each_level_of_the_tree(spark, monkeypatch):
    modes, remove = [], parcels.remove

    def noting(folder):
        modes.extend([(folder.stat().st_mode & 0o777, len(list(folder.iterdir())))] if folder.exists() else [])
        remove(folder)

    monkeypatch.setattr(parcels, "remove", noting)
    assert_large_state_trains_as_on_threads(spark, workers=6)
    assert set(modes) == {
        (0o700, 1),
        (0o700, 2),
        (0o700, 2 * (6 + 2)),
    }  # The states, and the workers' and merges' results.
