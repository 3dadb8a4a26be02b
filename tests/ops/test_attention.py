import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.ops.attention import Kernel, KeyValues, Window, pack_attention
from jgrpo.ops.masks import attention_mask
from jgrpo.ops.rope import rotate, rotation_at
from tests import emulation
from tests.tiny import assert_trees_close, export_for


def normal(seed, *shape):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def plain(queries, keys, values):
    """Computes unmasked attention of queries [K, R, D] over keys and values [K, T, D]."""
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


KERNELS = {
    "xla": Kernel("xla", 16),
    "tpu": Kernel("tpu", 16, interpret=True),
    "cudnn": Kernel("cudnn", 16),
}


def dense(queries, memory, visible_until, window):
    visible = attention_mask(visible_until)[:, None, None]
    if window:
        visible &= (window.positions[:, :, None] < window.expiries[:, None])[:, None, None]
    scores = jnp.einsum("bkrqd,bktd->bkrqt", queries, memory.keys) / queries.shape[-1] ** 0.5
    return jnp.einsum("bkrqt,bktd->bkrqd", jax.nn.softmax(scores, where=visible), memory.values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_passes(kernel, dtype, queries, memory, visible_until, cotangent, window=None):
    def attend(queries, memory):
        memory = jax.tree.map(lambda x: x.astype(dtype), KeyValues(*memory))
        op = functools.partial(pack_attention, kernel=kernel) if kernel else dense
        return op(queries, memory, visible_until, window)

    result, pull_back = jax.vjp(attend, queries, memory)
    return result, *pull_back(cotangent)


def arrays(seed, length):
    shape = (2, 2, 2, length, 12)
    return normal(seed, *shape), normal(seed + 1, *shape), normal(seed + 2, *shape)


def masks(seed, length):
    """Returns two rows of `visible_until`: one like a pack's, one random with some keys hidden."""
    rng, index = np.random.default_rng(seed), np.arange(length)
    ends = np.sort([*rng.integers(1, length, 4), length])
    packed = np.where(index < ends[0], ends[3], ends[np.searchsorted(ends, index, "right")])
    spans = rng.choice([-3, 0, 1, 5, 30], length, p=[0.1, 0.6, 0.1, 0.17, 0.03])
    return np.int32([packed, np.clip(index + spans, 0, length)])


@emulation.replacing_cudnn()
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 6e-2)]
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_matches_dense_attention_in_both_passes(kernel, dtype, bound):
    for seed in range(2):
        queries, memory, cotangent = arrays(seed, 57)
        inputs = queries, memory, masks(seed, 57), cotangent
        expected = both_passes(None, "float32", *inputs)
        assert not expected[0][1].any(axis=-1).all()  # Some query sees nothing.
        for ours, theirs in zip(
            both_passes(KERNELS[kernel], dtype, *inputs), expected, strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)


@emulation.replacing_cudnn()
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sink_takes_a_share_of_each_softmax_however_far_the_window_has_moved(kernel):
    (queries, memory, cotangent), window = arrays(0, 90), Window.of(POSITIONS, 7)

    def with_a_column(queries, memory, sinks):
        visible = attention_mask(GROUP) & (POSITIONS[:, :, None] < window.expiries[:, None])
        scores = jnp.einsum("bkrqd,bktd->bkrqt", queries, memory.keys) / queries.shape[-1] ** 0.5
        weights = jnp.exp(scores) * visible[:, None, None]
        weights /= weights.sum(axis=-1, keepdims=True) + jnp.exp(sinks)[..., None, None]
        return jnp.einsum("bkrqt,bktd->bkrqd", weights, memory.values)

    def ours(queries, memory, sinks):
        return pack_attention(queries, memory, GROUP, window, sinks=sinks, kernel=KERNELS[kernel])

    @functools.partial(jax.jit, static_argnums=0)
    def results(op):
        result, pull_back = jax.vjp(op, queries, KeyValues(*memory), 2 * normal(3, 2, 2))
        return result, pull_back(cotangent)

    assert_trees_close(results(ours), results(with_a_column), atol=2e-5)


@emulation.replacing_cudnn()
@pytest.mark.parametrize("kernel", KERNELS)
def test_hidden_blocks_are_not_read(kernel):
    """A NaN spreads through any tile that is read, even if masked, so it reveals such reads."""
    inputs = arrays(0, 64)
    for x in inputs:
        x[..., 16:32, :] = np.nan
    visible_until = np.tile(np.repeat(np.int32([64, 32, 64, 64]), 16), (2, 1))
    result, d_queries, d_memory = both_passes(
        KERNELS[kernel], "float32", inputs[0], inputs[1], visible_until, inputs[2]
    )
    assert np.isnan(result[..., 16:32, :]).all()
    assert all(np.isfinite(x[..., 32:, :]).all() for x in (result, d_queries, d_memory))


# A prompt of 20 tokens, with responses of 44, 9 and 17.
POSITIONS = np.r_[:64, 20:29, 20:37][None].repeat(2, axis=0).astype(np.int32)
GROUP = np.tile(np.repeat(np.int32([90, 64, 73, 90]), [20, 44, 9, 17]), (2, 1))


@emulation.replacing_cudnn()
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_window_counts_positions_and_not_places(kernel):
    queries, memory, cotangent = arrays(0, 90)
    inputs = queries, memory, GROUP, cotangent, Window.of(POSITIONS, 7)
    results = both_passes(KERNELS[kernel], "float32", *inputs)
    for ours, theirs in zip(results, both_passes(None, "float32", *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    seen = [16, 17, 18, 19, 73, 74, 75]
    expected = plain(queries[0, :, :, 75], *(x[0][:, seen] for x in memory))
    np.testing.assert_allclose(results[0][0, :, :, 75], expected, atol=1e-5)


@emulation.replacing_cudnn()
@pytest.mark.parametrize("kernel", KERNELS)
def test_blocks_outside_the_window_are_not_read(kernel):
    inputs = arrays(0, 90)
    for x in inputs:
        x[..., :8, :] = np.nan
    given = inputs[0], inputs[1], GROUP, inputs[2], Window.of(POSITIONS, 5)
    result, d_queries, d_memory = both_passes(KERNELS[kernel], "float32", *given)
    assert np.isnan(result[..., :12, :]).all()
    assert all(np.isfinite(x[..., 32:, :]).all() for x in (result, d_queries, d_memory))


def test_cudnn_is_given_only_the_keys_that_a_block_sees():
    def recording(*inputs, **settings):
        jax.debug.callback(lambda n: lengths.extend(n.tolist()), settings["key_value_seq_lengths"])
        return emulation.cudnn_stand_in(*inputs, **settings)

    lengths, (queries, memory, _) = [], arrays(0, 64)
    # A prompt of 5 tokens with responses of 27, 16 and 16, and a row of padding.
    visible_until = np.int32([np.repeat([64, 32, 48, 64], [5, 27, 16, 16]), np.arange(1, 65)])
    with emulation.replacing_cudnn(recording):
        pack_attention(queries, KeyValues(*memory), visible_until, kernel=KERNELS["cudnn"])
    jax.effects_barrier()
    assert (lengths[::2], lengths[1::2]) == ([16, 32, 5 + 16, 5 + 16], [16] * 4)


def lowered(name, platform, dtype, length, window=0):
    queries, memory, cotangent = arrays(0, length)
    with emulation.lowering():
        inputs = queries, memory, masks(0, length), cotangent
        inputs += (Window.of(masks(1, length), window) if window else None,)
        return export_for(platform, both_passes, Kernel(name), dtype, *inputs)


@pytest.mark.parametrize(("dtype", "window"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 99)])
def test_the_tpu_kernels_lower(dtype, window):
    assert lowered("tpu", "tpu", dtype, 600, window).count("custom_call @tpu_custom_call") == 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cudnn_lowers_to_one_call_a_pass_and_keeps_nothing_quadratic(dtype):
    text = lowered("cudnn", "cuda", dtype, 7168)
    calls = re.findall(r"@.?__cudnn\$fmha(\w+)", text)
    assert sorted(calls) == ["ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"]
    assert "tensor<7x2x1024x" in text  # What the loop keeps has an axis for its 7 blocks...
    assert not re.search(r"tensor<7x[\dx]*7168x", text)  # ...and none for all the keys.


def test_rope_turns_pairs_half_a_head_apart(call):
    x, positions = normal(0, 2, 3, 1, 4), np.array([[0, 1, 2], [7, 0, 9]])
    result = call(rotate, x, call(rotation_at, positions, frequencies=(1.0, 0.1)))
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * positions[..., None, None] * [1, 0.1])
    np.testing.assert_allclose(result, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)
