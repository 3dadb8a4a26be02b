import numpy as np

from jgrpo.ops.attention import KeyValues, pack_attention, shared_prompt_attention
from jgrpo.ops.rope import rotate, rotation_at


def normal(seed, *shape):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def plain(queries, keys, values):
    """Queries [K, R, D] over keys and values [K, T, D]."""
    weights = np.exp(queries @ keys.swapaxes(1, 2) / np.sqrt(queries.shape[-1]))
    return weights / weights.sum(-1, keepdims=True) @ values


def test_pack_attention_sees_what_is_visible(call):
    queries, (keys, values) = normal(0, 2, 2, 3, 5, 4), normal(1, 2, 2, 2, 5, 4)
    visible_until = np.array([[4, 3, 3, 4, 5], [0, 5, 2, 5, 5]])
    result = call(pack_attention, queries, KeyValues(keys, values), visible_until)
    for row, query, seen in [(0, 2, [0, 1, 2]), (0, 3, [0, 3]), (0, 4, [4]), (1, 2, [1])]:
        expected = plain(queries[row, :, :, query], keys[row][:, seen], values[row][:, seen])
        np.testing.assert_allclose(result[row, :, :, query], expected, atol=1e-5)
    assert not result[1, :, :, 0].any()


def test_slots_attend_to_their_prompt_and_their_response(call):
    queries, prompts, responses = (
        normal(0, 4, 2, 3, 4),
        normal(1, 2, 2, 2, 6, 4),
        normal(2, 2, 4, 2, 5, 4),
    )
    prompt_lengths, lengths, seats = (
        np.array([0, 4]),
        np.array([2, 5, 1, 3]),
        np.array([5, 1, 6, 3]),
    )
    arrays = queries, KeyValues(*prompts), prompt_lengths, KeyValues(*responses), lengths, seats
    result = call(shared_prompt_attention, *arrays, group_size=3)
    for slot, row in [(0, 1), (1, 0), (3, 1)]:
        parts = prompts[:, row, :, : prompt_lengths[row]], responses[:, slot, :, : lengths[slot]]
        expected = plain(queries[slot], *np.concatenate(parts, axis=2))
        np.testing.assert_allclose(result[slot], expected, atol=1e-5)


def test_rope_turns_pairs_half_a_head_apart(call):
    x, positions = normal(0, 2, 3, 1, 4), np.array([[0, 1, 2], [7, 0, 9]])
    result = call(rotate, x, call(rotation_at, positions, frequencies=(1.0, 0.1)))
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * positions[..., None, None] * [1, 0.1])
    np.testing.assert_allclose(result, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)
