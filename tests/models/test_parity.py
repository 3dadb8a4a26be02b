"""The decoder compared with transformers, in float32."""

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers
from flax.traverse_util import flatten_dict

from jgrpo.batching.packing import Group, Sample, pack
from jgrpo.config.sections.model import LoraConfig
from jgrpo.data import load_problems
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Request, Response
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.gradient import PolicyModel, score
from jgrpo.models.architecture import read_architecture
from jgrpo.models.families import FAMILIES, TEXT_TYPES
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.hub import model_folder
from jgrpo.models.hf.names import module_naming
from jgrpo.models.hf.peft import export_adapter, load_adapter, lora_of
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import open_tensors
from jgrpo.models.lora import adapter_shapes, init_adapter, overlay
from jgrpo.ops.attention import Kernel
from jgrpo.ops.sampling import Distribution
from jgrpo.system import runtime
from tests import tiny
from tests.models import families

pytestmark = pytest.mark.parity

TOKENS = np.random.default_rng(0).integers(20, 200, size=100).tolist()
# Longer and shorter than the window. Two share a start that is longer than it.
PROMPTS = [TOKENS[:45], TOKENS[:30] + TOKENS[50:53], TOKENS[60:65]]
SAMPLING = Sampling(
    distribution=Distribution(),
    group_size=3,
    max_new_tokens=40,
    eos_ids=tuple(range(4)),
    slots=6,
    max_prompts=3,
    max_prompt_tokens=48,
)


def loader_for(folder):
    has_tower = read_architecture(folder).has_vision_tower
    return (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )


def in_transformers(folder):
    import torch

    theirs, report = loader_for(folder).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return theirs


def their_logits(theirs, tokens):
    import torch

    return theirs(input_ids=torch.tensor([tokens])).logits[0]


def assert_same_logits(theirs, model, params, tokens):
    expected = their_logits(theirs, tokens).detach().numpy()
    actual = jax.jit(tiny.logits, static_argnums=0)(model, params, np.array(tokens))
    print(f"logits differ by up to {np.abs(actual - expected).max():.1e}")
    assert expected.std() > 0.5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def saved_by_transformers(folder, family, **options):
    """Saves a random model, whose norms are random too, under the config's published spelling."""
    import torch

    source = families.write_config(folder, family)
    written, architecture = (source / "config.json").read_text(), read_architecture(source)
    torch.manual_seed(0)
    theirs = loader_for(source).from_config(transformers.AutoConfig.from_pretrained(source))
    for name, parameter in theirs.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):  # As initialised, a state would be forgotten within a token.
            parameter.data += torch.linspace(-6, 0, len(parameter))
    theirs.save_pretrained(source, max_shard_size="20KB", **options)
    assert (source / "model.safetensors.index.json").exists()
    assert read_architecture(source) == architecture
    (source / "config.json").write_text(written)
    return source


def sampled(model, params, folder):
    engine, rng = NativeEngine(model, Tokenizer(folder)), np.random.default_rng(0)
    engine.set_weights(params, 0)
    sampler, groups = engine.sampler(SAMPLING, 0), []
    for number, prompt in enumerate(PROMPTS):
        sampler.submit(Request(number, prompt, [Response()] * SAMPLING.group_size))
    while len(groups) < len(PROMPTS):
        for number, responses, _ in sampler.step():
            samples = [Sample(r.tokens, r.logprobs, rng.normal()) for r in responses]
            groups.append(Group(PROMPTS[number], samples))
    return groups


def rescored(theirs, prompt, sample):
    """The sample with transformers' logprobs. Adds their weighted sum's gradient to `theirs`."""
    logits = their_logits(theirs, [*prompt, *sample.tokens])[len(prompt) - 1 : -1]
    logprobs = logits.log_softmax(-1)[range(len(logits)), sample.tokens]
    (sample.advantage * logprobs.sum()).backward()
    return sample._replace(logprobs=logprobs.tolist())


def their_gradient(tensors, naming, path):
    """In our layout. transformers joins an expert's gate and up, and transposes gpt-oss's."""
    if naming.of(path) in tensors:
        return tensors[naming.of(path)].grad.numpy()
    *experts, projection, leaf = path
    stack = naming.of((*experts, "down_proj" if projection == "down_proj" else "gate_up_proj"))
    x, is_up = tensors[stack + "_bias" * (leaf == "bias")].grad.numpy(), projection == "up_proj"
    if f"{stack}_bias" not in tensors:
        return x if projection == "down_proj" else np.split(x, 2, axis=1)[is_up]
    x = x if projection == "down_proj" else x[..., is_up::2]
    return x.ravel() if leaf == "bias" else x.mT


def test_every_family_has_a_case():
    assert {*FAMILIES, *TEXT_TYPES} <= families.CONFIGS.keys()


@pytest.mark.parametrize("family", families.CONFIGS)
def test_a_family_samples_trains_and_exports_as_in_transformers(tmp_path, family):
    runtime.make_room_for_programs()
    theirs = in_transformers(source := saved_by_transformers(tmp_path / "source", family))
    model, params = tiny.load(source)
    model = model.clone(kernel=Kernel("xla", 16))

    ours = sampled(model, params, source)
    assert max(len(s.tokens) for group in ours for s in group.samples) > 3 * families.WINDOW
    groups = [Group(prompt, [rescored(theirs, prompt, s) for s in own]) for prompt, own in ours]
    drawn, expected = (
        np.concatenate([s.logprobs for group in each for s in group.samples])
        for each in (ours, groups)
    )

    def loss(params, packs):
        logprobs = score(PolicyModel(model, Distribution()), params, packs).logprobs
        gaps = (logprobs - packs.sampler_logprobs) * (packs.sequences >= 0)
        return (packs.advantages * logprobs).sum(), abs(gaps).max()

    (packs,) = pack(groups, length=256, rows=2)
    gradient, packed_gap = jax.jit(jax.grad(loss, has_aux=True))(params, packs)
    naming, tensors = module_naming(family in TEXT_TYPES), dict(theirs.named_parameters())
    gradients = [
        (x, their_gradient(tensors, naming, at)) for at, x in flatten_dict(gradient).items()
    ]
    gaps = {
        "sampler": np.abs(drawn - expected).max(),
        "trainer": packed_gap,
        # A key's bias cancels in the softmax unless RoPE or a norm intervenes, hence the floor.
        "gradient": np.max([abs(a - b).max() / max(abs(b).max(), 1) for a, b in gradients]),
    }
    assert expected.mean() < -0.5  # Tokens that are certain would agree in any model.
    print(", ".join(f"{name} {gap:.1e}" for name, gap in gaps.items()))
    assert all(gap < 1e-4 for gap in gaps.values())

    trained = tiny.perturbed(params, 0.05)
    export_model(trained, source, tmp_path / "export", "float32", max_shard_size=20_000)
    exported = in_transformers(tmp_path / "export")
    assert_same_logits(exported, model, trained, TOKENS)
    others = [name for name in tensors if not naming.is_text(name)]
    assert bool(others) == (family in TEXT_TYPES)
    assert all(exported.get_parameter(name).equal(tensors[name]) for name in others)


def test_a_vision_checkpoint_may_have_the_names_of_transformers_modules(tmp_path):
    source = saved_by_transformers(tmp_path / "source", "mistral3", save_original_format=False)
    model, params = tiny.load(source)
    export_model(params, source, tmp_path / "export", "float32")
    names = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")
    assert {"lm_head.weight", "model.language_model.norm.weight"} < names.keys()
    assert_same_logits(in_transformers(tmp_path / "export"), model, params, TOKENS)


def test_qwens_text_model_may_have_been_saved_without_its_tower(tmp_path):
    source, alone = saved_by_transformers(tmp_path / "source", "qwen3_5"), tmp_path / "alone"
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(alone)
    assert "model.language_model.norm.weight" in open_tensors(alone)
    assert not read_architecture(alone).has_vision_tower
    tiny.assert_trees_close(tiny.load(alone)[1], tiny.load(source)[1], atol=0)


def test_qwens_experts_may_be_stacked_as_in_transformers_modules(tmp_path):
    each, stacked = (
        saved_by_transformers(tmp_path / str(x), "qwen3_moe", save_original_format=x)
        for x in (True, False)
    )
    assert "model.layers.0.mlp.experts.gate_up_proj" in open_tensors(stacked)
    tiny.assert_trees_close(tiny.load(stacked)[1], tiny.load(each)[1], atol=0)


def test_mxfp4_is_expanded_as_transformers_does_and_exported_so(tmp_path):
    import torch
    from transformers.integrations import mxfp4

    source = families.in_mxfp4(families.write_model(tmp_path, "gpt_oss", hidden_size=64))
    _, params = tiny.load(source, "1x2x2")
    export_model(params, source, tmp_path / "export", "float32")
    exported, files = in_transformers(tmp_path / "export"), open_tensors(source)
    stacks = [name.removesuffix("_blocks") for name in files if name.endswith("_blocks")]
    assert len(stacks) == 4 and not hasattr(exported.config, "quantization_config")
    for name in stacks:
        packed = (
            torch.tensor(files[x].get_tensor(x)) for x in (f"{name}_blocks", f"{name}_scales")
        )
        expected = mxfp4.convert_moe_packed_tensors(*packed).float()
        assert exported.get_parameter(name).equal(expected)
    assert_same_logits(exported, *tiny.load(source), [token % 20 for token in TOKENS])


@pytest.mark.parametrize("family", ["phi3", "gemma3", "qwen3_moe", "qwen3_5"])
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_adapters_of_fused_matrices_and_beside_towers_and_experts_suit_peft(tmp_path, family):
    import peft

    source, out = saved_by_transformers(tmp_path / "source", family), tmp_path / "out"
    model, params = tiny.load(source)
    shapes = adapter_shapes(model, lora := lora_of(LoraConfig(rank=2), model))
    adapter = tiny.perturbed(init_adapter(shapes, seed=0), 0.1)
    export_adapter(adapter, lora, str(source), out, "float32", tokenizer=Tokenizer(source))
    theirs = peft.PeftModel.from_pretrained(in_transformers(source), out)
    theirs.save_pretrained(tmp_path / "theirs")
    assert lora_of(LoraConfig(adapter=f"{tmp_path}/theirs"), model) == lora
    adapted = overlay(params, load_adapter(tmp_path / "theirs", shapes, model))
    tiny.assert_trees_close(adapted, overlay(params, adapter), atol=0)
    assert_same_logits(theirs, model.clone(lora_scale=lora.scale), adapted, TOKENS)


@pytest.mark.parametrize(
    "rope",
    [
        families.YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        families.YARN | {"attention_factor": 1.3, "original_max_position_embeddings": 8192},
        families.YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "factor": None},
        {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [4.0] * 32}
        | {"original_max_position_embeddings": 64, "factor": 9.0},
    ],
)
def test_the_options_of_scaled_rope(tmp_path, rope):
    folder = tiny.write_config(tmp_path, head_dim=64, rope_scaling=rope)
    scaling = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    frequencies, scale = scaling(transformers.AutoConfig.from_pretrained(folder))
    ours = read_architecture(folder).rope_in(0)
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-5)
    assert ours.scale == pytest.approx(scale)


def test_smollm2_loads_and_exports(tmp_path):
    source = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    question = "Ana has 17 pens and gives 9 away. How many are left?"
    tokens = list(load_problems([{"prompt": question}], source)[0].tokens)
    model, params = tiny.load(source)
    assert_same_logits(in_transformers(source), model, params, tokens)

    trained = tiny.perturbed(params, 1e-3)
    export_model(trained, source, tmp_path / "export", "float32")
    assert_same_logits(in_transformers(tmp_path / "export"), model, trained, tokens)
    chat = [{"role": "user", "content": question}]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == tokens
