"""Mixtures of experts: their cost, their shards, their files, and replaying their routing."""

import dataclasses
import functools
import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jgrpo.batching.packing import Group, Packer, Sample
from jgrpo.config.sections.model import LoraConfig, MeshConfig
from jgrpo.engines.native import cache
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Request, Response, complete
from jgrpo.engines.sampling import Sampling
from jgrpo.learner import gradient
from jgrpo.learner.gradient import PolicyModel
from jgrpo.learner.throughput import FlopCounter
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder, apply, forward
from jgrpo.models.devices import make_mesh
from jgrpo.models.hf.peft import lora_of, targets_of
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import narrow_params, param_shapes
from jgrpo.models.layout import device_bytes
from jgrpo.ops.experts.mixture import Tiling
from jgrpo.ops.experts.routing import EXPERT_DTYPE, NO_EXPERT
from jgrpo.ops.losses import Objective, Totals
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError
from tests import runs, tiny
from tests.models import families

TOKENS = np.random.default_rng(0).integers(4, len(tiny.VOCABULARY), size=500).tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: families.write_model(tmp_path_factory.mktemp(name), name))


def gradient_of(policy, params, packs):
    accumulate, zeros = (
        gradient.accumulator(policy, Objective()),
        jax.tree.map(jnp.zeros_like, params),
    )
    return accumulate(params, zeros, packs, None, None, Totals(1.0, 1.0))


def one_sequence(length, start=0):
    prompt, response = np.split(TOKENS[start : start + length], [8])
    return [Group(prompt, [Sample(response, [math.nan] * len(response), 1.0)])]


def executed_flops(monkeypatch, folder, count):
    """Counts every product as the update runs it. XLA's own figure counts a loop's body once."""

    def counting(subscripts, a, b, real=jnp.einsum, **options):
        program = jax.make_jaxpr(functools.partial(real, subscripts, **options))(a, b)
        (dot,) = (e for e in program.eqns if e.primitive.name == "dot_general")
        summed = [dot.invars[0].aval.shape[i] for i in dot.params["dimension_numbers"][0][0]]
        flops = 2 * dot.outvars[0].aval.size * math.prod(summed)
        jax.debug.callback(lambda: counted.append(flops))
        return real(subscripts, a, b, **options)

    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    model, params = tiny.load(families.write_model(folder, "qwen3_moe", num_experts=count, **sizes))
    (packs,), counted = Packer.plain(length=496, rows=1).pack(one_sequence(497)), []
    with monkeypatch.context() as patch:
        patch.setattr(jnp, "einsum", counting)
        jax.block_until_ready(gradient_of(PolicyModel(model, Distribution()), params, packs))
        jax.effects_barrier()
    return sum(counted), FlopCounter(model, params).flops(one_sequence(497))


@pytest.mark.slow
def test_flops_follow_the_active_experts(monkeypatch, tmp_path):
    (few, needed), (many, _) = (executed_flops(monkeypatch, tmp_path / str(n), n) for n in (4, 32))
    # Tiles that have room for every token in every expert, as a dense fallback would.
    monkeypatch.setattr(Tiling, "of", lambda **_: Tiling(1, 496))
    dense, _ = executed_flops(monkeypatch, tmp_path / "dense", 31)  # No traced program has 31.
    print(f"8 times the experts: {many / few:.3f} times the FLOPs, and {dense / few:.1f} if dense")
    assert needed < few < 2 * needed
    assert many < 1.2 * few < dense / 4


@pytest.mark.slow
def test_a_mesh_shards_the_experts_and_changes_nothing(folders):
    groups = [group for start in range(0, 200, 50) for group in one_sequence(37, start)]
    (packs,), results = Packer.plain(length=40, rows=4).pack(groups), []
    for mesh, shards in ("1x1x1", 1), ("2x2x2", 4):
        model, params = tiny.load(folders("gpt_oss"), mesh)
        total, shares = gradient_of(PolicyModel(model, Distribution()), params, packs)
        for tree in params, total:
            for stack in tree["layers.0"]["mlp"]["experts"].values():
                assert device_bytes(stack["weight"]) == stack["weight"].nbytes // shards
        results.append(jax.tree.map(lambda x: x / max(abs(x).max(), 1), (total, shares)))
    assert all(abs(x).max() > 0 for x in jax.tree.leaves(results[0][0]))
    tiny.assert_trees_close(*results, atol=1e-5)


def test_the_mesh_must_divide_the_experts(folders):
    with pytest.raises(InputError, match=r"mesh.fsdp \(4\) does not divide .* experts \(6\)"):
        make_mesh(MeshConfig(fsdp=4), read_architecture(folders("qwen3_moe")), jax.devices())


def test_routers_stay_in_float32_and_take_no_adapter(folders):
    model, params = tiny.load(folders("qwen3_moe"))
    for tree in narrow_params(params, jnp.bfloat16), param_shapes(model, jnp.bfloat16):
        mlp = tree["layers.0"]["mlp"]
        assert mlp["gate"]["weight"].dtype == jnp.float32
        assert mlp["experts"]["up_proj"]["weight"].dtype == jnp.bfloat16
    sparse = Decoder(read_architecture(folders("gpt_oss")))
    assert targets_of(lora_of(LoraConfig(rank=2), sparse)) == [f"{x}_proj" for x in "koqv"]
    with pytest.raises(InputError, match="no up_proj outside its experts"):
        lora_of(LoraConfig(rank=2, targets=("up_proj",)), sparse)


def test_sampler_and_update_get_the_same_rounded_sinks(folders):
    model, params = tiny.load(folders("gpt_oss"))
    model, one = model.clone(attention_dtype=jnp.bfloat16), np.ones((1, 1), np.int32)
    inputs = one, one, lambda queries, _, sinks, __: (queries, sinks), [None] * 2
    given = jax.jit(lambda params: apply(model, params, *inputs).kept[0])(params)
    stored = params["layers.0"]["self_attn"]["sinks"]
    assert (given.ravel() == stored.astype(jnp.bfloat16)).all() and (given.ravel() != stored).any()


UP = "model.layers.2.mlp.experts.{}.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP.format(5): None}, f"lacks some of the model's tensors: {UP.format(5)}"),
        ({UP.format(6): np.ones((16, 32), "f")}, f"does not use: {UP.format(6)}"),
        ({UP.format(3): np.ones((32, 16), "f")}, r"3.up_proj.weight is F32 \(32, 16\), but"),
    ],
)
def test_each_experts_tensor_is_checked(folders, tmp_path, changes, message):
    path = shutil.copytree(folders("qwen3_moe"), tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path) | changes
    safetensors.numpy.save_file({name: x for name, x in tensors.items() if x is not None}, path)
    with pytest.raises(InputError, match=message):
        tiny.load(path.parent)


@pytest.mark.slow
def test_the_sampler_records_every_inputs_experts_and_the_update_replays_them(folders, caplog):
    model, params = tiny.load(folder := folders("gpt_oss"))
    sizes = {"group_size": 3, "max_new_tokens": 130, "slots": 6, "max_prompts": 3}
    sampling = Sampling(
        distribution=Distribution(), eos_ids=(), max_prompt_tokens=32, records_experts=True, **sizes
    )
    sampling = dataclasses.replace(sampling, cache_bytes=250 * cache.token_bytes(model))
    engine = NativeEngine(model, Tokenizer(folder), stop=["sa"])
    engine.set_weights(params, 0)
    # They share pages. Responses are preempted, paused, saved, and cut at a stop string.
    prompts, sampler = (
        [TOKENS[:30], TOKENS[:17] + TOKENS[50:53], TOKENS[60:61]],
        engine.sampler(sampling, 0),
    )
    for number, prompt in enumerate(prompts):
        sampler.submit(Request(number, prompt, [Response()] * 3))
    paused = sorted([*sampler.step(), *sampler.pause(finish=False)])
    saved = json.loads(json.dumps([[r.to_json() for r in result.responses] for result in paused]))
    requests = [
        Request(i, prompts[i], list(map(Response.from_json, x))) for i, x in enumerate(saved)
    ]
    assert any(r.tokens and not r.is_finished for request in requests for r in request.responses)
    groups = [
        Group(prompt, [Sample(r.tokens, r.logprobs, 1.0, experts=r.experts) for r in responses])
        for prompt, responses in zip(prompts, complete(sampler, requests), strict=True)
    ]
    assert "the KV cache is full" in caplog.text
    assert any(len(s.tokens) < 130 for group in groups for s in group.samples)

    choices, run = model.architecture.experts.choices, jax.jit(functools.partial(forward, model))
    for prompt, samples in groups:
        for sample in samples:
            inputs = [*prompt, *sample.tokens[:-1]]
            row = np.pad(inputs, (0, 160 - len(inputs))), np.arange(160), np.full(160, 160)
            expected = run(params, *(x[None] for x in row))[1].chosen[0, : len(inputs)]
            recorded = np.frombuffer(sample.experts, EXPERT_DTYPE).reshape(-1, *choices)
            np.testing.assert_array_equal(recorded, expected)

    # The packs are long enough for the last layer to skip the tokens that predict nothing.
    (packs,) = Packer.plain(length=2560, rows=1, choices=choices).pack(groups)
    policy = PolicyModel(model, Distribution(), replayed=choices)
    states = jax.jit(gradient.predicting_states, static_argnums=0)
    assert not states(policy, params, packs)[1].overruled.any()
    moved = tiny.perturbed(params, 0.05, seed=1)
    replayed, own = (states(x, moved, packs)[1] for x in (policy, policy.untruncated))
    is_routed = replayed.chosen != NO_EXPERT
    np.testing.assert_array_equal(is_routed[:, :, 0], packs.experts[:, :, 0] != NO_EXPERT)
    assert 0 < is_routed[:, :, 1].sum() < is_routed[:, :, 0].sum()
    assert (replayed.chosen == packs.experts)[is_routed].all() and replayed.overruled.any()
    assert (own.chosen != packs.experts)[is_routed].any() and not own.overruled.any()


@pytest.mark.slow
def test_stale_responses_replay_their_experts_across_a_resume(train, folders, tmp_path):
    settings = f"model.name={folders('qwen3_moe')}", "data.eval=", "optimizer.kind=muon"
    settings += "num_steps=4", "checkpoint.every=2", "rollout.max_new_tokens=24", "rollout.slots=12"
    steps = train(whole := tmp_path / "whole", *settings, *runs.MODES["in flight"])
    assert steps[0]["experts/overruled"] == 0 < steps[2]["experts/overruled"] < 0.5
    assert all(1 < line["experts/max_load"] <= 3 for line in steps)

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/4")
    train(resumed, *settings, *runs.MODES["in flight"])
    assert runs.outcome(resumed) == runs.outcome(whole)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_experts_lower_for_accelerators(folders, monkeypatch, platform):
    monkeypatch.setattr(Tiling, "of", lambda real=Tiling.of, **x: real(**x | {"on_cpu": False}))
    model, params = tiny.load(folders("gpt_oss"), "1x2x2")
    model, (packs,) = (
        model.clone(dtype=jnp.bfloat16),
        Packer.plain(length=40, rows=2).pack(one_sequence(41)),
    )
    policy = PolicyModel(model, Distribution())
    program = jax.jit(jax.grad(lambda params: gradient.score(policy, params, packs).logprobs.sum()))
    # A device's two experts, each with a tile of 128 rows.
    assert "tensor<2x128x32xf32>" in tiny.export_for(platform, program, params)
