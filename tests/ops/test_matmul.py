import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.ops.matmul import linear
from tests.tiny import assert_trees_close


def both_passes(x, weight, cotangent, *, dtype):
    y, pull_back = jax.vjp(lambda x, weight: linear(x, weight, dtype), x, weight)
    return y, *pull_back(cotangent)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rows", [3, 50])
def test_inputs_are_rounded_and_results_are_not(call, dtype, rows):
    rng = np.random.default_rng(0)
    arrays = [np.float32(rng.normal(size=s)) for s in [(2, rows, 8), (6, 8), (2, rows, 6)]]
    x, weight, cotangent = (a.astype(dtype).astype(np.float64) for a in arrays)
    expected = x @ weight.T, cotangent @ weight, np.einsum("bto,bti->oi", cotangent, x)
    assert_trees_close(call(both_passes, *arrays, dtype=dtype), expected, atol=2e-5)


def test_every_product_has_bfloat16_inputs_and_no_transposed_left_operand():
    arrays = [np.zeros(shape, np.float32) for shape in [(100, 8), (6, 8), (100, 6)]]
    text = jax.jit(functools.partial(both_passes, dtype=jnp.bfloat16)).lower(*arrays).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert [(p.count("bf16"), p.endswith("f32>")) for p in products] == [(2, True)] * 3
    assert all("contracting_dims = [1] x" in p for p in products)
