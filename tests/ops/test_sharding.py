import jax
import numpy as np
import pytest

from jgrpo.ops.sharding import microbatches, split_by_rank

BATCH = {"id": np.arange(12), "pair": np.arange(24).reshape(12, 2)}


def test_ranks_take_strided_rows(call):
    for rank in range(3):
        part = call(split_by_rank, BATCH, rank, world_size=3)
        assert part["id"].tolist() == list(range(rank, 12, 3))
        assert part["pair"].tolist() == BATCH["pair"][rank::3].tolist()


def test_microbatches_are_a_seeded_partition(call):
    first, again, other = (call(microbatches, jax.random.key(s), BATCH, count=4) for s in (0, 0, 1))
    assert first["id"].shape == (4, 3)
    assert sorted(first["id"].ravel().tolist()) == list(range(12))
    assert first["id"].tolist() == again["id"].tolist() != other["id"].tolist()
    np.testing.assert_array_equal(first["pair"][..., 0], 2 * first["id"])


def test_no_row_is_dropped_to_make_parts_equal():
    with pytest.raises(ValueError, match="12 rows do not divide into 5"):
        split_by_rank(BATCH, 0, world_size=5)
    with pytest.raises(ValueError, match="12 rows do not divide into 5"):
        microbatches(jax.random.key(0), BATCH, count=5)
    with pytest.raises(ValueError, match="rank 3 is outside"):
        split_by_rank(BATCH, 3, world_size=3)
    with pytest.raises(ValueError, match="one leading size"):
        split_by_rank([np.zeros(2), np.zeros(4)], 0, world_size=2)
