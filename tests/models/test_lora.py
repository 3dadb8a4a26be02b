"""Runs that train a LoRA adapter, and adapter folders in PEFT's format."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

from jgrpo import export
from jgrpo.config.flags import parse_flags
from jgrpo.config.sections.model import LoraConfig
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.hub import model_folder
from jgrpo.models.hf.peft import export_adapter, load_adapter, lora_of
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.lora import adapter_shapes, init_adapter, overlay
from jgrpo.system import InputError
from jgrpo.training.setup.grpo import make_setup
from jgrpo.training.weights.pretrained import Pretrained
from tests import tiny
from tests.runs import lines, outcome

pytestmark = pytest.mark.slow

SETTINGS = "lora.rank=4", "loss.kl_coef=0.001", "checkpoint.every=7"
TOKENS = np.random.default_rng(0).integers(len(tiny.VOCABULARY), size=30)
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tiny_folder, tiny_model, tmp_path_factory):
    """Returns a folder with the tiny model in bfloat16, the dtype of published models."""
    export_model(tiny_model[1], tiny_folder, folder := tmp_path_factory.mktemp("base"), "bfloat16")
    return folder


@pytest.fixture(scope="module")
def trained(train, base, tmp_path_factory):
    train(
        folder := tmp_path_factory.mktemp("lora"), f"model.name={base}", *SETTINGS, "num_steps=14"
    )
    export.main([f"--workdir={folder}", f"--output={folder}/adapter", "--format=adapter"])
    return folder


def logits(base, adapter=None, tokens=TOKENS):
    model, params = tiny.load(base)
    if adapter:
        lora = lora_of(LoraConfig(adapter=str(adapter)), model)
        params = overlay(params, load_adapter(adapter, adapter_shapes(model, lora), model))
        model = model.clone(lora_scale=lora.scale)
    return jax.jit(tiny.logits, static_argnums=0)(model, params, tokens)


def test_it_learns_and_both_exports_compute_the_same(trained, base):
    first, *steps = lines(trained / "metrics.jsonl")
    assert first["eval/reward"] < 0.2 < 0.8 < steps[-1]["eval/reward"]
    assert steps[0]["kl"] < 1e-9 < 0.1 < max(line.get("kl", 0) for line in steps)
    assert max(line["mismatch/mean_abs"] for line in steps) < 1e-4
    merged = logits(trained / "export")
    np.testing.assert_allclose(logits(base, trained / "adapter"), merged, rtol=0, atol=1e-4)
    assert np.abs(merged - logits(base)).max() > 1
    export.main([f"--workdir={trained}"])
    assert (trained / "export-14/model.safetensors").read_bytes() == outcome(trained)[2]


def test_a_resume_is_exact_and_needs_the_same_adapter_and_base(train, trained, base, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/14")
    for settings, message in [
        ((*SETTINGS, "lora.rank=5"), "lora.rank was 4 and is now 5"),
        ((*SETTINGS, "lora.alpha=1"), "LoRA settings differ"),
        ((), "lora.rank was 4 and is now 0"),
    ]:
        with pytest.raises(InputError, match=message):
            train(copy, f"model.name={base}", *settings, "num_steps=14")
    train(copy, f"model.name={base}", *SETTINGS, "num_steps=14")
    assert outcome(copy) == outcome(trained)


def test_a_changed_base_is_noticed(train, tiny_model, base, tmp_path, capsys):
    model = shutil.copytree(base, tmp_path / "model")
    train(tmp_path / "run", f"model.name={model}", "lora.rank=4", "num_steps=1")
    export_model(tiny.perturbed(tiny_model[1], 0.1), base, model, "bfloat16")
    with pytest.raises(InputError, match="which the adapter was trained on, differ"):
        train(tmp_path / "run", f"model.name={model}", "lora.rank=4", "num_steps=2")
    with pytest.raises(SystemExit, match="2"):
        export.main([f"--workdir={tmp_path}/run"])
    assert "not those that the adapter was trained on" in capsys.readouterr().err


def test_the_reference_shares_the_frozen_bfloat16_base(flags, base, tmp_path, caplog):
    def pretrained(*settings):
        config, _ = parse_flags(flags(tmp_path, *SETTINGS, *settings))
        return Pretrained(config, make_setup(config, jax.devices()), needs_reference=True)

    own = pretrained(f"model.name={base}", "model.dtype=bfloat16")
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, own.frozen, own.reference))
    assert {str(x.dtype) for x in jax.tree.leaves(own.frozen) if x.ndim == 2} == {"bfloat16"}
    assert pretrained("lora.base_dtype=float32").frozen["embed_tokens"]["weight"].dtype == "float32"
    assert "rounded" not in caplog.text
    pretrained()
    assert "rounded to bfloat16; see lora.base_dtype" in caplog.text


def test_an_existing_adapter_is_the_start_and_the_reference(train, trained, base, tmp_path):
    settings = f"model.name={base}", f"lora.adapter={trained}/adapter", "loss.kl_coef=0.1"
    settings += "num_steps=2", "export.format=adapter", "rollout.temperature=3"
    first, one, two = train(tmp_path, *settings, mesh="1x2x2")
    assert one["kl"] < 1e-9 < two["kl"]
    assert first["eval/reward"] == lines(trained / "metrics.jsonl")[-1]["eval/reward"]
    assert (
        np.abs(logits(base, tmp_path / "export") - logits(base, trained / "adapter")).max() > 1e-3
    )


@pytest.mark.parametrize(
    ("fields", "tensors", "keys", "message"),
    [
        ({"use_dora": True}, {}, {}, "use_dora=True is not supported"),
        ({"peft_type": "IA3"}, {}, {}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, {}, {}, "pissa"),
        ({"alpha_pattern": {"q_proj": 3}}, {}, {}, "alpha_pattern"),
        ({"of_the_future": 1}, {}, {}, "of_the_future"),
        ({"r": "4"}, {}, {}, "r and lora_alpha must be"),
        ({"r": 2}, {}, {}, r"needs floats of \(\d+, 2\)|needs floats of \(2, "),
        ({}, {f"{Q}.lora_B.weight": None}, {}, "q_proj.lora_A.weight is not half of a pair"),
        ({}, {"base_model.model.lm_head.weight": np.ones(1)}, {}, "lm_head.weight is not half"),
        ({}, {}, {"rank": 8}, "lora.rank differs .* which has rank 4, alpha 8"),
        ({}, {}, {"alpha": 1.0}, "lora.alpha differs"),
        ({}, {}, {"targets": ("q_proj",)}, "lora.targets differs"),
    ],
)
def test_what_would_compute_something_else_is_refused(
    trained, tiny_model, tmp_path, fields, tensors, keys, message
):
    folder = shutil.copytree(trained / "adapter", tmp_path / "adapter")
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    tensors = safetensors.numpy.load_file(file) | tensors
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, file)
    with pytest.raises(InputError, match=message):
        lora_of(LoraConfig(adapter=str(folder), **keys), tiny_model[0])


def test_an_adapter_of_another_model_gets_a_warning(flags, trained, base, tmp_path, caplog):
    for settings, warns in [([f"model.name={base}"], False), ([], True)]:
        config, _ = parse_flags(flags(tmp_path, f"lora.adapter={trained}/adapter", *settings))
        make_setup(config, jax.devices())
        assert (f"was made for {base}" in caplog.text) == warns


def test_a_full_run_has_no_adapter(finished, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        export.main([f"--workdir={finished}", f"--output={tmp_path}", "--format=adapter"])
    assert "has no adapter" in capsys.readouterr().err


def assert_peft_agrees(base, adapter, tokens=TOKENS):
    import peft
    import torch

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    expected = theirs(torch.tensor(tokens[None])).logits[0].detach().numpy()
    ours = logits(base, adapter, tokens)
    print(f"largest difference: {np.abs(ours - expected).max():.1e}")
    assert np.abs(logits(base, None, tokens) - expected).max() > 0.1
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parity
def test_peft_loads_a_trained_adapter(trained, base):
    assert_peft_agrees(base, trained / "adapter")


@pytest.mark.parity
def test_peft_loads_an_adapter_of_smollm2(tmp_path):
    source = model_folder(name := "HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    lora = lora_of(LoraConfig(rank=8), model := tiny.load(source)[0])
    adapter = tiny.perturbed(init_adapter(adapter_shapes(model, lora), seed=0), 0.01)
    export_adapter(adapter, lora, name, tmp_path / "out", "float32", tokenizer=Tokenizer(source))
    assert_peft_agrees(source, tmp_path / "out", TOKENS + 500)


@pytest.mark.parity
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.1},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
        {"target_modules": r".*(0.self_attn.k_proj|1.mlp.down_proj)", "lora_alpha": 2.5},
    ],
)
def test_adapters_of_peft_load_and_go_back(base, tmp_path, options):
    import peft
    import torch

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=3, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    peft.get_peft_model(theirs, settings).save_pretrained(tmp_path / "in")
    assert_peft_agrees(base, tmp_path / "in")
    lora = lora_of(LoraConfig(adapter=f"{tmp_path}/in"), model := tiny.load(base)[0])
    adapter = load_adapter(tmp_path / "in", adapter_shapes(model, lora), model)
    export_adapter(adapter, lora, str(base), tmp_path / "out", "float32", tokenizer=Tokenizer(base))
    assert_peft_agrees(base, tmp_path / "out")
    np.testing.assert_array_equal(logits(base, tmp_path / "out"), logits(base, tmp_path / "in"))
