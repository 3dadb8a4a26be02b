"""Gated DeltaNet over trees and over cached states, against the rule written token by token."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.ops.linear_attention import (
    Projected,
    StateAccess,
    States,
    Tree,
    cached_delta_net,
    pack_delta_net,
)
from tests import tiny

KEY_HEADS, HEADS, KEY, VALUE, WIDTH = 2, 4, 5, 3, 4
CHANNELS = 2 * KEY + HEADS // KEY_HEADS * VALUE
NONE = 99


def drawn(rng, rows, length, decay=0.1):
    shape = rows, length, HEADS
    channels = rng.normal(size=(rows, length, KEY_HEADS, CHANNELS))
    given = Projected(channels, -rng.exponential(decay, shape), rng.uniform(size=shape))
    return jax.tree.map(jnp.float32, (given, rng.normal(size=(WIDTH, KEY_HEADS, CHANNELS))))


def random_tree(rng, length, branching):
    """Each token's parent, or -1, and the tree's `visible_until`."""
    path, parents, until = [], [], np.zeros(length, np.int32)
    for token in range(length):
        if rng.random() < branching:
            path = path[: max(0, len(path) - rng.geometric(rng.choice([0.1, 0.7])))]
        parents.append(path[-1] if path else -1)
        path.append(token)
        until[path] = token + 1
    return np.array(parents), until


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, 0))
def token_by_token(given, filters, parents):
    """Keeps the state after every token. An extra last one stays zero, as the roots' parent."""

    def step(kept, token):
        recent, state = (x[parents[token]] for x in kept)
        channels, log_decay, rate = (x[token] for x in given)
        window = jnp.concatenate([recent, channels[None]])
        x = jax.nn.silu((window * filters).sum(0))
        query, key = (
            jnp.repeat(y / jnp.sqrt((y**2).sum(1, keepdims=True) + 1e-6), HEADS // KEY_HEADS, 0)
            for y in (x[:, :KEY], x[:, KEY : 2 * KEY])
        )
        state *= jnp.exp(log_decay)[:, None, None]
        error = x[:, 2 * KEY :].reshape(HEADS, VALUE) - jnp.einsum("hk,hkv->hv", key, state)
        state += jnp.einsum("h,hk,hv->hkv", rate, key, error)
        kept = kept[0].at[token].set(window[1:]), kept[1].at[token].set(state)
        return kept, jnp.einsum("hk,hkv->hv", query, state) / KEY**0.5

    shapes = (WIDTH - 1, KEY_HEADS, CHANNELS), (HEADS, KEY, VALUE)
    zeros = tuple(jnp.zeros((len(parents) + 1, *shape)) for shape in shapes)
    return jax.lax.scan(step, zeros, jnp.arange(len(parents)))[1]


def packed(given, filters, until, chunk=4):
    return pack_delta_net(
        given, filters, Tree.of(until, chunk=chunk), key_size=KEY, dtype="float32"
    )


@functools.partial(jax.jit, static_argnums=0)
def with_gradient(layer, given, filters, tree, cotangent):
    outputs, pull_back = jax.vjp(lambda *inputs: layer(*inputs, tree), given, filters)
    return outputs, pull_back(cotangent)


@pytest.mark.parametrize("decay", [0.02, 0.5, 60])
@pytest.mark.parametrize("seed", range(4))
def test_a_token_continues_from_its_parent_alone_in_both_passes(seed, decay):
    rng = np.random.default_rng(seed)
    trees = [random_tree(rng, 61, branching) for branching in (0, 0.05, 0.1, 0.2, 0.4, 1)]
    parents, until = map(np.stack, zip(*trees, strict=True))
    inputs, cotangent = drawn(rng, len(trees), 61, decay), rng.normal(size=(6, 61, HEADS, VALUE))
    actual = with_gradient(packed, *inputs, until, cotangent)
    expected = with_gradient(token_by_token, *inputs, parents, cotangent)
    tiny.assert_trees_close(actual[0], expected[0], atol=2e-5)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual[1], expected[1])), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * max(abs(theirs).max(), 1))


def test_the_links_of_a_pack_grow_with_its_length_however_it_branches():
    # A comb whose teeth hang from every token of its spine, and so from every chunk of that.
    comb = np.r_[np.arange(256, 128, -1), np.arange(129, 257)]
    rng = np.random.default_rng(0)
    others = [random_tree(rng, 256, rng.uniform(0, 0.3))[1] for _ in range(30)]
    tree = jax.jit(functools.partial(Tree.of, chunk=8))(
        np.stack([np.full(256, 256), comb, *others])
    )
    counts = []
    for sources, links in zip(np.asarray(tree.sources), tree.links.tolist(), strict=True):
        needed = {(chunk, s) for chunk, own in enumerate(sources) for s in own if s < 32}
        assert sorted(needed) == sorted(tuple(link) for link in links if link[0] < 32)
        counts.append(len(needed))
    assert counts[0] == 31 < max(counts) == tree.most_links < 64


def test_no_step_of_a_loop_copies_every_chunk():
    """That would take quadratic time."""
    given, filters = drawn(np.random.default_rng(0), 1, 37 * 4)
    inputs = given, filters, np.full((1, 37 * 4), 37 * 4), np.zeros((1, 37 * 4, HEADS, VALUE))
    text = with_gradient.lower(packed, *inputs).compile().as_text()
    names = re.findall(r"body=(%[\w.]+)", text)
    bodies = [part for part in text.split("\n\n") if part.split(" ")[0] in names]
    assert sum("f32[1,37," in body for body in bodies) == 2
    assert not re.search(r"= f32\[1,37,\S* (copy|broadcast)\(", "".join(bodies))


@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_prefilled_chunks_and_decoded_tokens_continue_the_state_that_they_name(monkeypatch, branch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, **each: each[branch](*x))
    rng = np.random.default_rng(0)
    # A prompt of 10 tokens with two responses of 3, and a sequence of 4 whose first is prefilled.
    parents = np.r_[-1:12, 9, 13, 14, -1, 16:19]
    given, filters = drawn(rng, 1, len(parents))
    expected = token_by_token(given, filters, parents[None])[0]
    shapes = (4, WIDTH - 1, KEY_HEADS, CHANNELS), (4, 1, HEADS, KEY, VALUE)
    states = States(*(jnp.full(shape, jnp.nan) for shape in shapes))
    run = jax.jit(functools.partial(cached_delta_net, dtype="float32"))

    def feed(states, length, *rows):
        first, *access = map(np.array, zip(*rows, strict=True))
        index = first[:, None] + np.arange(length)
        own = jax.tree.map(lambda x: x[0, index], given)
        outputs, states = run(own, filters, states, StateAccess(*access))
        is_real = np.arange(length) < access[2][:, None]
        np.testing.assert_allclose(outputs[is_real], expected[index[is_real]], atol=1e-5)
        return states

    idle = 0, NONE, NONE, 0
    states = feed(states, 4, (0, NONE, 0, 4), (16, NONE, 3, 1), idle, (4, 0, 0, 4), (8, 0, 1, 2))
    states = feed(states, 1, (10, 1, 0, 1), (13, 1, 2, 1), (17, 3, 3, 1), idle)
    for n in (1, 2):
        states = feed(states, 1, idle, (17 + n, 3, 3, 1), (10 + n, 0, 0, 1), (13 + n, 2, 2, 1))
