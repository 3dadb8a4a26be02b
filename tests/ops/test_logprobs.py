import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.ops.logprobs import token_scores
from jgrpo.ops.sampling import Distribution
from tests.tiny import assert_trees_close, sorted_support


@pytest.mark.parametrize(
    "distribution",
    [Distribution(), Distribution(temperature=0.7, top_p=0.8), Distribution(top_k=3, top_p=0.9)],
)
@pytest.mark.parametrize("chunk_size", [3, 64])
@pytest.mark.parametrize(
    "used", [slice(2), slice(3), slice(2, 3)], ids=["logprobs", "all", "entropy"]
)
def test_values_and_gradients_equal_those_of_dense_logits(call, distribution, chunk_size, used):
    rng = np.random.default_rng(0)
    hidden, head = np.float32(rng.normal(size=(2, 11, 6))), np.float32(rng.normal(size=(20, 6)))
    targets, weights = rng.integers(20, size=(2, 11)), np.float32(rng.normal(size=(3, 2, 11)))
    mask = np.arange(11) < np.array([[7], [4]])
    is_target = targets[..., None] == np.arange(20)
    support = sorted_support(hidden @ head.T / distribution.temperature, distribution)
    assert distribution.is_truncated == (is_target & ~support)[mask].any()

    def dense(hidden, head):
        logits = hidden @ head.T / distribution.temperature
        whole = jax.nn.log_softmax(logits)
        kept = jax.nn.log_softmax(jnp.where(support | is_target, logits, -jnp.inf))
        picked = [jnp.where(is_target, x, 0).sum(-1) for x in (kept, whole)]
        return [x * mask for x in (*picked, -(jnp.exp(whole) * whole).sum(-1))]

    def chunked(hidden, head):
        settings = {"distribution": distribution, "chunk_size": chunk_size}
        return list(token_scores(hidden, head, targets, mask, **settings))

    def with_gradients(scores, hidden, head):
        def loss(*inputs):
            return (jnp.stack(scores(*inputs)[used]) * weights[used]).sum()

        return scores(hidden, head), jax.grad(loss, (0, 1))(hidden, head)

    actual = call(functools.partial(with_gradients, chunked), hidden, head)
    assert_trees_close(actual, with_gradients(dense, hidden, head), atol=2e-5)


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_memory_follows_the_chunk_in_both_passes(top_p):
    rows, length, vocabulary, width = 8, 2048, 151_936, 64

    def temporary_bytes(chunk_size):
        def loss(hidden, head, targets):
            settings = {"distribution": Distribution(top_p=top_p), "chunk_size": chunk_size}
            scores = token_scores(hidden, head, targets, targets >= 0, **settings)
            return scores.logprobs.sum(), scores.entropy

        program = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(
            jax.ShapeDtypeStruct((rows, length, width), jnp.float32),
            jax.ShapeDtypeStruct((vocabulary, width), jnp.float32),
            jax.ShapeDtypeStruct((rows, length), jnp.int32),
        )
        return program.compile().memory_analysis().temp_size_in_bytes

    all_logits = 4 * rows * length * vocabulary
    assert temporary_bytes(16) < all_logits / 20
    assert temporary_bytes(16) < temporary_bytes(64) / 2
