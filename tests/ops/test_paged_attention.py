import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.ops import attention
from jgrpo.ops.attention import KeyValues, Lookup, Paging, paged, paged_attention
from tests import emulation, tiny

PAGE, PAGES, HEADS, GROUP, SIZE = 8, 48, 3, 2, 16
XLA = Paging(page=PAGE, tile=2, chunk=3, wide=(2, 2))
TPU, CUDNN = (XLA._replace(kernel=name, on_cpu=False) for name in ("tpu", "cudnn"))
# Rows 0 to 3 share three pages, and rows 4 and 5 share one. Row 2 is idle.
SHARED, LENGTHS = np.array([3, 3, 3, 3, 1, 1, 0]), np.array([25, 40, 0, 64, 9, 32, 1])


def case(length):
    """Returns queries, keys and values by page, and a causal lookup. Unused tokens are NaN."""
    rng = np.random.default_rng(0)
    free, table = iter(rng.permutation(PAGES)), np.zeros((len(LENGTHS), 9), np.int32)
    ends = LENGTHS + -LENGTHS % length
    memory = np.full((2, PAGES, HEADS, PAGE, SIZE), np.nan, np.float32)
    for row, end in enumerate(ends):
        for n in range(max(SHARED[row], -(-end // PAGE))):
            is_shared = n < SHARED[row] and row not in (0, 4)
            table[row, n] = table[row - 1, n] if is_shared else next(free)
        for i in range(end):
            memory[:, table[row, i // PAGE], :, i % PAGE] = rng.normal(size=(2, HEADS, SIZE))
    until = np.int32(np.maximum(ends[:, None] + np.arange(1 - length, 1), 0))
    queries = np.float32(rng.normal(size=(len(ends), HEADS, GROUP, length, SIZE)))
    return queries, memory, Lookup(table, np.zeros_like(until), until, SHARED)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(paging, dtype, bundle, queries, memory, lookup):
    shapes = attention.pool_shapes(paging, pages=PAGES, heads=HEADS, size=SIZE, dtype=dtype)
    pool, pages = jax.tree.map(jnp.zeros_like, shapes), jnp.arange(PAGES)
    pool = attention.write_tokens(pool, KeyValues(*memory), pages, pages * 0)
    return paged_attention(queries, pool, lookup, paging=paging, bundle=bundle)


def plainly(queries, memory, lookup):
    result = np.zeros_like(queries)
    for row, q in np.argwhere(lookup.since < lookup.until):
        whole = np.concatenate(memory[:, lookup.table[row]].swapaxes(0, 1), axis=2)
        keys, values = whole[:, :, lookup.since[row, q] : lookup.until[row, q]]
        weights = np.exp(queries[row, :, :, q] @ keys.swapaxes(1, 2) / np.sqrt(SIZE))
        result[row, :, :, q] = weights / weights.sum(-1, keepdims=True) @ values
    return result


@pytest.mark.parametrize(("length", "bundle"), [(1, 1), (1, 3), (1, 8), (PAGE, 1)])
@pytest.mark.parametrize("paging", [XLA, XLA._replace(on_cpu=False)])
def test_a_query_sees_its_own_range_of_tokens(paging, length, bundle):
    queries, memory, causal = case(length)
    later = np.int32(causal.until * np.array([0.5, 0.9, 0, 0.1, 0.9, 0.6, 0])[:, None])
    for lookup in (causal, causal._replace(since=later)):
        result = attend(paging, jnp.float32, bundle, queries, memory, lookup)
        np.testing.assert_allclose(result, plainly(queries, memory, lookup), atol=1e-5)


@pytest.mark.parametrize("paging", [XLA, XLA._replace(on_cpu=False)])
def test_a_bfloat16_pool_takes_two_bytes_a_number(paging):
    shapes = attention.pool_shapes(paging, pages=1, heads=1, size=1, dtype=jnp.bfloat16)
    assert {x.dtype.itemsize for x in shapes} == {2}
    error = np.abs(attend(paging, jnp.bfloat16, 4, *case(1)) - plainly(*case(1))).max()
    assert 1e-4 < error < 3e-2


@pytest.mark.parametrize(("bundle", "tiles"), [(1, 2 + 3 + 4 + 1 + 2 + 1), (4, 2 + 1 + 9)])
def test_only_tiles_that_hold_tokens_are_read_and_shared_ones_once(monkeypatch, bundle, tiles):
    def counting(*arguments, real=paged._attend_tiles):
        jax.debug.callback(lambda: calls.append(1))
        return real(*arguments)

    calls = []
    monkeypatch.setattr(paged, "_attend_tiles", counting)
    attend(XLA._replace(chunk=1, wide=(2, 1)), jnp.float32, bundle, *case(1)).block_until_ready()
    jax.effects_barrier()
    assert len(calls) == tiles


def assert_agrees(paging, dtype, length):
    queries, memory, lookup = case(length)
    inputs = queries, np.nan_to_num(memory, nan=9.0), lookup  # Accelerators' pools start as zeros.
    ours, expected = (attend(p, dtype, 4, *inputs) for p in (paging, paging._replace(kernel="xla")))
    tolerance = 1e-5 if dtype == jnp.float32 else 3e-2
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours[LENGTHS > 0], expected[LENGTHS > 0], atol=tolerance)


@pytest.mark.parametrize(("dtype", "length"), [(jnp.float32, 1), (jnp.bfloat16, PAGE)])
def test_the_tpu_kernel_agrees_in_interpret_mode(dtype, length):
    with emulation.interpreting_the_tpu():
        assert_agrees(TPU, dtype, length)


def test_xla_reads_the_tpu_kernels_layout():
    queries, memory, lookup = case(1)
    shapes = attention.pool_shapes(TPU, pages=PAGES, heads=HEADS, size=SIZE, dtype=jnp.float32)
    assert [x.shape for x in shapes] == [(PAGES, PAGE, 8, 128)]
    pool, pages = jax.tree.map(jnp.zeros_like, shapes), jnp.arange(PAGES)
    pool = attention.write_tokens(pool, KeyValues(*memory), pages, pages * 0)
    result = jax.jit(functools.partial(paged_attention, paging=XLA))(queries, pool, lookup)
    np.testing.assert_allclose(result, plainly(queries, memory, lookup), atol=1e-5)


def test_the_cudnn_adapter_agrees_around_a_stand_in_for_the_kernel():
    with emulation.replacing_cudnn():
        assert_agrees(CUDNN, jnp.bfloat16, 1)


@pytest.mark.parametrize("length", [1, 64])
@pytest.mark.parametrize(
    ("kernel", "platform", "dtype"),
    [
        ("tpu", "tpu", jnp.float32),
        ("tpu", "tpu", jnp.bfloat16),
        ("cudnn", "cuda", jnp.bfloat16),
        ("cudnn", "cuda", jnp.float16),
        ("xla", "cuda", jnp.float16),
        ("xla", "tpu", jnp.bfloat16),
        ("xla", "cuda", jnp.float32),
    ],
)
def test_every_path_lowers(kernel, platform, dtype, length):
    paging = emulation.paging_for(kernel)
    pool = attention.pool_shapes(paging, pages=64, heads=3, size=64, dtype=dtype)
    ends = np.zeros((4, length), np.int32)
    lookup = Lookup(np.zeros((4, 20), np.int32), ends, ends, ends[:, 0])
    program = jax.jit(functools.partial(paged_attention, paging=paging, bundle=4))
    with emulation.lowering():
        text = tiny.export_for(platform, program, jnp.zeros((4, 3, 2, length, 64)), pool, lookup)
    assert ("tpu_custom_call" in text) == (kernel == "tpu")
    assert ("__cudnn$fmhaSoftmax" in text) == (kernel == "cudnn" and length == 1)
