import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.ops.experts.mixture import Tiling, mix
from jgrpo.ops.experts.routing import NO_EXPERT, Load, Routing, route
from jgrpo.ops.matmul import linear

TOKENS, EXPERTS, ACTIVE, SIZE = 37, 6, 2, 8
RNG = np.random.default_rng(0)
WEIGHTS, X, GATES = (
    np.float32(RNG.normal(size=shape))
    for shape in [(EXPERTS, SIZE, SIZE), (TOKENS, SIZE), (TOKENS, ACTIVE)]
)
ROUTINGS = {
    "even": np.argsort(RNG.random((TOKENS, EXPERTS)))[:, :ACTIVE],
    "collapsed": np.tile([4, 1], (TOKENS, 1)),  # A capacity limit would drop most of these.
    "partly on other devices": np.argsort(RNG.random((TOKENS, 3 * EXPERTS)))[:, :ACTIVE] - EXPERTS,
    "all padding": np.full((TOKENS, ACTIVE), NO_EXPERT),
}


def expert(weight, x):
    return jnp.tanh(linear(x, weight, jnp.float32)) + 1  # Not 0 for an empty row.


def densely(weights, x, gates, chosen):
    shares = (jax.nn.one_hot(chosen, EXPERTS) * gates[..., None]).sum(axis=1)
    return (shares.T[..., None] * jax.vmap(expert, (0, None))(weights, x)).sum(axis=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_passes(tiling, is_frozen, chosen, weights=WEIGHTS):
    op = functools.partial(mix, expert, tiling, is_frozen) if tiling else densely
    weights, x, gates = map(jnp.asarray, (weights, X, GATES))
    result, pull_back = jax.vjp(lambda *inputs: op(*inputs, chosen), weights, x, gates)
    return result, *pull_back(x[::-1])


def assert_matches_dense(tiling):
    for chosen in ROUTINGS.values():
        pairs = zip(
            both_passes(tiling, False, chosen), both_passes(None, False, chosen), strict=True
        )
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


@pytest.mark.parametrize("tiling", [Tiling(1, 8), Tiling(EXPERTS, 16)])
def test_no_token_is_dropped_in_either_pass(tiling):
    assert_matches_dense(tiling)


@pytest.mark.gpu
def test_the_experts_on_an_accelerator():
    assert jax.default_backend() != "cpu", "this needs an accelerator"
    assert_matches_dense(Tiling(1, 8))
    assert_matches_dense(Tiling(EXPERTS, 16))


def test_frozen_experts_still_pass_on_the_gradient():
    frozen, trained = (both_passes(Tiling(1, 8), x, ROUTINGS["even"]) for x in (True, False))
    assert trained[1].any() and not frozen[1].any()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), frozen[2:], trained[2:])


def test_an_expert_without_tokens_is_not_read():
    weights = np.where(np.isin(range(EXPERTS), [4, 1])[:, None, None], WEIGHTS, np.nan)
    results = both_passes(Tiling(1, 8), False, ROUTINGS["collapsed"], weights)
    assert all(np.isfinite(x).all() for x in results)


def test_bfloat16_experts_are_not_copied():
    weights = jax.ShapeDtypeStruct((512, 64, 64), jnp.bfloat16)
    program = jax.jit(functools.partial(mix, expert, Tiling(1, 8), True))
    compiled = program.lower(weights, np.ones((TOKENS, 64), "f"), GATES, ROUTINGS["even"]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weights.size / 2


LOGITS = np.log(np.float32([[[0.1, 0.2, 0.3, 0.4]] * 3]))
REPLAY = Routing(np.array([[True, True, False]]), np.array([[[NO_EXPERT] * 2, [0, 3], [0, 1]]]))


@pytest.mark.parametrize(
    ("normalises", "expected"),
    [(True, [[4 / 7, 3 / 7], [0.2, 0.8]]), (False, [[0.4, 0.3], [0.1, 0.4]])],
)
def test_replay_fixes_the_choice_and_not_its_weights(normalises, expected):
    gates, routes = route(LOGITS, REPLAY, active=2, normalises=normalises)
    np.testing.assert_allclose(gates[0, :2], expected, rtol=1e-6)
    assert routes.chosen.tolist() == [[[3, 2], [0, 3], [NO_EXPERT] * 2]]
    gradient = jax.grad(lambda x: route(x, REPLAY, active=2, normalises=normalises)[0][0, 1, 0])
    assert gradient(LOGITS)[0, 1, 0] > 0


def test_the_load_leaves_out_padding():
    routes = route(LOGITS, REPLAY, active=2, normalises=True)[1]
    load = Load.of(jax.tree.map(lambda x: x[:, :, None], routes), count=4)
    assert load.tokens.tolist() == [[1, 0, 1, 2]]
    assert load._replace(tokens=np.r_[load.tokens, [[1] * 4]]).metrics() == {
        "experts/max_load": 2,
        "experts/mean_max_load": 1.5,
        "experts/idle": 1 / 8,
        "experts/overruled": 1 / 8,
    }
