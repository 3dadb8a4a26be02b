"""The decoder compared with transformers, in float32."""

import json

import jax
import numpy as np
import pytest
import transformers

from jgrpo.data import load_problems
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.hub import model_folder
from tests import tiny

pytestmark = pytest.mark.parity

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {},
    "llama_biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 4},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rms_norm_eps": 1e-3},
    "qwen3_biases": {"model_type": "qwen3", "attention_bias": True},
}


def assert_same_logits(folder, model, params, tokens):
    import torch

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    expected = theirs(torch.tensor([tokens])).logits[0].detach().numpy()
    actual = jax.jit(tiny.logits, static_argnums=0)(model, params, np.array(tokens))
    print(f"largest difference: {np.abs(actual - expected).max():.1e}")
    assert expected.std() > 0.5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_load_and_export(tmp_path, family, tied):
    import torch

    # transformers reads any Qwen2 model's vocabulary as bytes, so the tokenizer is byte-level.
    fields = {"tie_word_embeddings": tied, **FAMILIES[family]}
    source = tiny.write_chatml_config(tmp_path / "source", **fields)
    written = (source / "config.json").read_text()
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(source)
    )
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(source, max_shard_size="20KB")
    assert (source / "model.safetensors.index.json").exists()

    tokens = np.random.default_rng(0).integers(len(tiny.VOCABULARY), size=100).tolist()
    model, params = tiny.load(source)
    assert_same_logits(source, model, params, tokens)
    # Restores the config's older format, which most models have.
    (source / "config.json").write_text(written)
    assert tiny.load(source)[0] == model

    trained = tiny.perturbed(params, 0.05)
    export_model(trained, source, tmp_path / "export", "float32", max_shard_size=20_000)
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] == tied
    assert_same_logits(tmp_path / "export", model, trained, tokens)


def test_smollm2_loads_and_exports(tmp_path):
    source = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    question = "Ana has 17 pens and gives 9 away. How many are left?"
    tokens = list(load_problems([{"prompt": question}], source)[0].tokens)
    model, params = tiny.load(source)
    assert_same_logits(source, model, params, tokens)

    trained = tiny.perturbed(params, 1e-3)
    export_model(trained, source, tmp_path / "export", "float32")
    assert_same_logits(tmp_path / "export", model, trained, tokens)
    chat = [{"role": "user", "content": question}]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == tokens
