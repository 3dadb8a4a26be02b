"""Shared-prompt packs against a reference that takes one sequence at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.batching.feed import PackFeed
from jgrpo.batching.packing import Group, Packer, Sample, pack
from jgrpo.learner.gradient import PolicyModel, accumulator, score
from jgrpo.models.decoder import Decoder
from jgrpo.models.hf.weights import param_shapes
from jgrpo.models.layout import zeros
from jgrpo.ops.attention import Kernel
from jgrpo.ops.losses import Objective, Totals
from jgrpo.ops.sampling import Distribution
from tests import emulation, tiny

TEMPERATURE = 0.7


@functools.partial(jax.jit, static_argnums=0)
def sequence_logprobs(model, params, tokens, weights):
    """Returns the gradient of a weighted sum of next-token logprobs, and those logprobs."""

    def weighted(params):
        logprobs = jax.nn.log_softmax(tiny.logits(model, params, tokens)[:-1] / TEMPERATURE)
        picked = logprobs[jnp.arange(len(logprobs)), tokens[1:]]
        return picked @ weights, picked

    return jax.grad(weighted, has_aux=True)(params)


def naive(model, params, seed, denominator):
    """Returns random groups, their totals, and their gradient computed one sequence at a time.

    The groups' sampler logprobs come from the same computation.
    """
    rng = np.random.default_rng(seed)

    def tokens(longest):
        return rng.integers(len(tiny.VOCABULARY), size=rng.choice([1, 2, longest])).tolist()

    drafts = [(tokens(10), [tokens(20) for _ in range(rng.integers(1, 7))]) for _ in range(4)]
    lengths = [len(response) for _, responses in drafts for response in responses]
    gradient, groups = jax.tree.map(np.zeros_like, params), []
    for prompt, responses in drafts:
        groups.append(Group(prompt, []))
        for response in responses:
            advantage = rng.normal()
            count = {
                "token": sum(lengths),
                "sequence": len(lengths) * len(response),
                "constant": len(lengths) * 20,
            }[denominator]
            span = slice(len(prompt) - 1, len(prompt) - 1 + len(response))
            weights = np.zeros(29, np.float32)
            weights[span] = -advantage / count
            share, logprobs = sequence_logprobs(
                model, params, np.resize(prompt + response, 30), weights
            )
            gradient = jax.tree.map(np.add, gradient, share)
            groups[-1].samples.append(Sample(response, np.array(logprobs)[span], advantage))
    return groups, Totals(float(sum(lengths)), float(len(lengths))), gradient


@pytest.mark.parametrize(
    ("length", "rows", "mesh", "denominator", "remat"),
    [
        (29, 1, "1x1x1", "token", False),
        (50, 3, "1x1x1", "sequence", True),
        (300, 1, "1x1x1", "constant", False),
        (40, 4, "2x2x2", "sequence", False),
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_any_packing_gives_the_naive_logprobs_and_gradient(
    tiny_folder, tiny_model, seed, length, rows, mesh, denominator, remat
):
    groups, totals, expected = naive(*tiny_model, seed, denominator)
    model, params = tiny.load(tiny_folder, mesh)
    gradient, devices = zeros(param_shapes(model)), model.layout.replicas
    policy = PolicyModel(
        model.clone(remat=remat), Distribution(temperature=TEMPERATURE), logit_chunk=16
    )
    objective = Objective(denominator=denominator, constant_length=20)
    for packs in PackFeed(model.layout, Packer.for_updates(length=length, rows=rows)).microbatches(
        groups
    ):
        assert packs.tokens.addressable_shards[0].data.shape == (rows // devices, length)
        logprobs = score(policy, params, packs).logprobs
        np.testing.assert_allclose(logprobs, packs.sampler_logprobs, rtol=0, atol=1e-5)
        gradient, _ = accumulator(policy, objective)(params, gradient, packs, None, None, totals)
    assert max(np.abs(x).max() for x in jax.tree.leaves(expected)) > 0.01
    tiny.assert_trees_close(gradient, expected, atol=1e-5)


@pytest.mark.slow
def test_remat_saves_memory(tiny_model):
    deep = dataclasses.replace(tiny_model[0].architecture, layers=6)
    params = param_shapes(Decoder(deep))
    (packs,) = pack([Group([1], [Sample([2], [0.0], 1.0)])], length=256, rows=1)

    def temporary_bytes(remat):
        accumulate = accumulator(
            PolicyModel(Decoder(deep, remat=remat), Distribution()), Objective()
        )
        program = accumulate.lower(params, params, packs, None, None, Totals(1.0, 1.0))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(True) < temporary_bytes(False) / 2


@pytest.mark.slow
def test_memory_is_linear_in_the_length_of_a_pack(tiny_model):
    model, params = tiny_model

    def temporary_bytes(length):
        packs = Packer.for_updates(length=length, rows=1).shapes[0]
        accumulate = accumulator(PolicyModel(model, Distribution()), Objective())
        program = accumulate.lower(params, params, packs, None, None, Totals(1.0, 1.0))
        return program.compile().memory_analysis().temp_size_in_bytes

    print(f"ratio: {(ratio := temporary_bytes(16_384) / temporary_bytes(4_096)):.2f}")
    assert 2 < ratio <= 4.5


@pytest.mark.parametrize(
    ("kernel", "platform", "dtype", "remat", "expected"),
    [
        ("tpu", "tpu", "bfloat16", False, ["xbf16", "attention_to_memory"]),
        ("cudnn", "cuda", "bfloat16", False, ["xbf16", "SoftmaxBackward"]),
        ("cudnn", "cuda", "float16", True, ["xf16", "SoftmaxBackward"]),
        ("xla", "cuda", "float16", False, ["xf16"]),
    ],
)
def test_the_update_lowers_for_accelerators(tiny_model, kernel, platform, dtype, remat, expected):
    model, params = tiny_model
    model = model.clone(dtype=dtype, attention_dtype=dtype, kernel=Kernel(kernel), remat=remat)
    accumulate = accumulator(PolicyModel(model, Distribution()), Objective())
    batch = Packer.for_updates(length=32, rows=1).shapes[0], None, None, Totals(1, 1)
    with emulation.lowering():
        text = tiny.export_for(platform, accumulate, params, params, *batch)
    assert all(part in text for part in expected)
    # Without remat, the barriers are a workaround for the CPU, and must not reach other platforms.
    assert ("optimization_barrier" in text) == remat
