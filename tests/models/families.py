"""A tiny config for each family, spelt as its published checkpoints spell theirs."""

import json

import numpy as np
import safetensors.numpy

from jgrpo.models.families import FAMILIES, TEXT_TYPES
from tests import tiny

WINDOW = 11
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
UNTIED = {"tie_word_embeddings": False}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.0, 5.0, 9.0]}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_theta": 1000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "attn_output_gate": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}

CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3, "head_dim": 16, **UNTIED},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 4, **UNTIED},
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rms_norm_eps": 1e-3,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "olmo2": {"model_type": "olmo2", **UNTIED},
    "olmo3": {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": YARN, **MIXED, **UNTIED},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW, **UNTIED},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0]},
    "phi3": {
        "model_type": "phi3",
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
        "rope_scaling": LONGROPE,
    },
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "mistral3": {"model_type": "mistral", "sliding_window": None, "head_dim": 16, **UNTIED},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.001,
        "output_router_logits": False,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,  # Low enough to cut off a tiny model's activations.
        "rope_theta": 150000,
        "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        **MIXED,
        **UNTIED,
    },
    "qwen3_5_text": HYBRID | UNTIED,
    "qwen3_5": HYBRID | {"num_hidden_layers": 2, "layer_types": None, "full_attention_interval": 2},
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_TOWERS = {
    "qwen3_5": {
        "vision_config": _QWEN_TOWER | {"out_hidden_size": 32},
        "tie_word_embeddings": True,
    },
    "gemma3": {"vision_config": TOWER, "mm_tokens_per_image": 4},
    "mistral3": {"vision_config": TOWER | {"model_type": "pixtral"}, **UNTIED},
}


def _text_fields(name):
    fields = {"model_type": "llama", "pad_token_id": None} | CONFIGS[name]
    return fields | {"architectures": [FAMILIES[fields["model_type"]].model_class]}


def write_config(folder, name):
    """Writes the family's folder without weights."""
    # transformers reads any Qwen2 model's vocabulary as bytes, so the tokenizer is byte-level.
    tiny.write_chatml_config(folder, **_text_fields(name))
    return _with_tower(folder, name) if name in TEXT_TYPES else folder


def _with_tower(folder, name):
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    classes = [FAMILIES[text["model_type"]].with_vision[1]]
    outer = {"model_type": name, "architectures": classes, "text_config": text, **_TOWERS[name]}
    (folder / "config.json").write_text(json.dumps(outer))
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def write_model(folder, name, **more):
    """Writes a random model without torch. One tensor stands in for a vision tower."""
    is_qwen = name == "qwen3_5"
    write_config = tiny.write_chatml_config if is_qwen else tiny.write_config
    model = tiny.write_model(folder, write_config, **_text_fields(name) | more)
    if name not in TEXT_TYPES:
        return model
    text = safetensors.numpy.load_file(path := model / "model.safetensors")
    tensors = {f"language_model.{name}": x for name, x in text.items()}
    others = ["vision_tower.bias"]
    if is_qwen:  # It also has a head that predicts further tokens.
        tensors = {name.replace("model.", "model.language_model."): x for name, x in text.items()}
        others = ["model.visual.merger.norm.bias", "mtp.norm.weight"]
    safetensors.numpy.save_file(tensors | dict.fromkeys(others, np.float16([1, 2, 3])), path)
    return _with_tower(model, name)


def in_mxfp4(folder):
    """Replaces a gpt-oss model's experts by random ones in MXFP4."""
    tensors, rng = (
        safetensors.numpy.load_file(folder / "model.safetensors"),
        np.random.default_rng(0),
    )
    for name in [name for name, x in tensors.items() if x.ndim == 3]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = rng.integers(
            256, size=(count, outputs, inputs // 32, 16), dtype="B"
        )
        tensors[f"{name}_scales"] = rng.integers(
            120, 124, (count, outputs, inputs // 32), dtype="B"
        )
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
