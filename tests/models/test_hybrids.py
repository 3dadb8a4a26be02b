"""What is particular to models with linear layers. `test_parity.py` checks their results."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jgrpo import jeton
from jgrpo.algorithms.optimizers import muon
from jgrpo.batching.packing import LONG_PACK, Group, Sample, pack
from jgrpo.config.sections.model import LORA_TARGETS, LoraConfig
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.native.inputs import idle_chunk, idle_slots
from jgrpo.learner.gradient import PolicyModel, accumulator, score
from jgrpo.models.devices import Shape, misfit
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.peft import lora_of, targets_of
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.layout import device_bytes
from jgrpo.ops.losses import Objective, Totals
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError
from tests import emulation, tiny
from tests.engines.test_native import SAMPLING
from tests.models import families


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its last layer is linear, and its states last for dozens of tokens."""
    fields = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    return families.write_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **fields)


def random_groups(count, prompt, response):
    rng = np.random.default_rng(0)

    def sample():
        tokens = rng.integers(
            4, 7, rng.integers(1, response)
        )  # So few that responses share starts.
        return Sample(tokens, [np.nan] * len(tokens), rng.normal())

    return [Group(rng.integers(4, 20, prompt), [sample() for _ in range(4)]) for _ in range(count)]


@pytest.mark.slow
def test_a_response_scores_in_a_long_pack_as_it_does_alone(folder):
    model, params = tiny.load(folder)
    groups = random_groups(3, prompt=100, response=30)
    alone = jax.jit(lambda tokens: jax.nn.log_softmax(tiny.logits(model, params, tokens)))

    def scored(prompt, sample):
        logprobs = np.asarray(alone(np.resize([*prompt, *sample.tokens], 130)))
        return sample._replace(logprobs=logprobs[99 + np.arange(len(sample.tokens)), sample.tokens])

    groups = [Group(prompt, [scored(prompt, s) for s in samples]) for prompt, samples in groups]
    (packs,) = pack(groups, length=LONG_PACK, rows=1)  # Its last layer runs for half of the tokens.
    logprobs = score(PolicyModel(model, Distribution()), params, packs).logprobs
    is_used = packs.sequences >= 0
    np.testing.assert_allclose(logprobs[is_used], packs.sampler_logprobs[is_used], atol=1e-5)


@pytest.mark.slow
def test_a_mesh_and_remat_change_no_gradient(folder):
    (packs,), results = pack(random_groups(4, prompt=40, response=12), length=80, rows=4), []
    for mesh, remat in ("1x1x1", False), ("2x2x2", True):
        model, params = tiny.load(folder, mesh)
        accumulate = accumulator(PolicyModel(model.clone(remat=remat), Distribution()), Objective())
        zeros = jax.tree.map(jnp.zeros_like, params)
        total, _ = accumulate(params, zeros, packs, None, None, Totals(1.0, 1.0))
        results.append(jax.device_get(total))
    matrix = total["layers.1"]["linear_attn"]["in_proj_qkv"]["weight"]
    assert device_bytes(matrix) == matrix.nbytes // 4
    gaps = jax.tree.map(lambda a, b: abs(a - b).max() / abs(a).max(), *results)
    assert all(gap < 1e-4 for gap in jax.tree.leaves(gaps))


@pytest.mark.parametrize(("kernel", "platform"), [("tpu", "tpu"), ("cudnn", "cuda")])
def test_both_passes_lower_for_accelerators(folder, kernel, platform):
    model, params = tiny.load(folder, "2x1x2")
    model = model.clone(dtype=jnp.bfloat16, attention_dtype=jnp.bfloat16)
    (packs,) = pack(random_groups(2, prompt=40, response=12), length=128, rows=2)
    accumulate = accumulator(PolicyModel(model, Distribution()), Objective()).__wrapped__
    inputs = params, params, packs, None, None, Totals(1.0, 1.0)
    assert "stablehlo.while" in tiny.export_for(platform, jax.jit(accumulate), *inputs)
    model = decoding.sampling_model(model.clone(paging=emulation.paging_for(kernel)))
    given, pools = (model, SAMPLING, params), cache.shapes(model, SAMPLING)
    inputs = jax.random.key(0), pools, idle_slots(model, SAMPLING, SAMPLING.slots), 1
    with emulation.lowering():
        text = tiny.export_for(platform, decoding.decode, *given, *inputs)
        tiny.export_for(platform, decoding.prefill, *given, pools, idle_chunk(model, SAMPLING))
    assert "tpu_custom_call" in text or "__cudnn" in text


def test_no_sampling_program_copies_the_states(folder):
    model, params = tiny.load(folder)
    model, sampling = decoding.sampling_model(model), dataclasses.replace(SAMPLING, slots=4096)
    pools, slots = cache.shapes(model, sampling), idle_slots(model, sampling, 8)
    pairs = np.zeros((sampling.slots, 2), np.int32)
    for program in (
        decoding.copy.lower(model, (1,), pools, pairs[:8], pairs),
        decoding.decode.lower(model, sampling, params, jax.random.key(0), pools, slots, 1),
        decoding.prefill.lower(model, sampling, params, pools, idle_chunk(model, sampling)),
    ):
        assert program.compile().memory_analysis().temp_size_in_bytes < device_bytes(pools[1]) / 4


def test_the_tensor_axis_must_divide_the_linear_key_heads(folder):
    arch = tiny.load(folder)[0].architecture
    wide = dataclasses.replace(arch, key_heads=4)
    assert "linear_num_key_heads (2)" in misfit(Shape(1, 1, 4), wide)


def test_lora_adapts_the_linear_layers_projections(folder):
    targets = set(targets_of(lora_of(LoraConfig(rank=2), tiny.load(folder)[0])))
    assert set(LORA_TARGETS) - targets == {"qkv_proj", "gate_up_proj"} and len(targets) == 12


def test_muon_leaves_the_filters_to_adam(folder):
    params = {"conv1d": tiny.load(folder)[1]["layers.1"]["linear_attn"]["conv1d"]}
    optimizer = muon(1.0, 0.9, 0.99, 1e-12)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    sizes = abs(updates["conv1d"]["weight"])  # Adam's first step is the same for every weight.
    np.testing.assert_allclose(sizes, sizes.mean(), rtol=1e-3)


def test_an_export_keeps_the_other_heads_and_does_not_round_the_exponent(tmp_path):
    source, target = families.write_model(tmp_path, "qwen3_5"), tmp_path / "export"
    export_model(tiny.load(source)[1], source, target, "bfloat16")
    before, after = (safetensors.numpy.load_file(f / "model.safetensors") for f in (source, target))
    assert after.keys() == before.keys()
    kept = [name for name, x in after.items() if x.dtype.name != "bfloat16"]
    assert sorted(name.split(".")[-1] for name in kept) == ["A_log", "bias", "weight"]
    assert all((after[name] == before[name]).all() for name in kept)


def test_an_eos_that_only_the_text_config_names_ends_a_response(tmp_path):
    folder = families.write_model(tmp_path, "qwen3_5")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 77
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()
    assert 77 in Tokenizer(folder).eos_ids


def test_jetons_are_refused(folder):
    with pytest.raises(InputError, match="linear attention cannot"):
        jeton.load_encoder(folder)
