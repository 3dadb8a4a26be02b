import json

import pytest

from jgrpo.models.architecture import log_caveats, read_architecture
from jgrpo.system import InputError
from tests import tiny
from tests.models import families


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma2"}, "'gemma2' is not supported; jgrpo loads llama, .*gemma3_text"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": "twice"}}, "RoPE parameters|factor"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"model_type": "olmo2", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "olmo3", "sliding_window": None}, "sliding_window"),
        ({"model_type": "olmo3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        ({"model_type": "phi3", "resid_pdrop": 0.1}, "resid_pdrop"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma3_text", "hidden_activation": "silu"}, "hidden_activation"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "gemma3", "text_config": {"attention_dropout": 0.1}}, "attention_dropout"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {}}, "quantization"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, "ministral3"),
        ({"model_type": "qwen3_moe", "output_router_logits": True}, "output_router_logits"),
        ({"model_type": "gpt_oss", "output_router_logits": True}, "output_router_logits"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, r"experts \(4\) .* num_experts_per_tok"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"model_type": "qwen3_moe", "quantization_config": {"quant_method": "fp8"}}, "quantiz"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"model_type": "gpt_oss", "quantization_config": {"load_in_4bit": True}}, "load_in_4bit"),
        (families.HYBRID | {"attn_output_gate": False}, "attn_output_gate"),
        (families.HYBRID | {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (families.HYBRID | {"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        (families.HYBRID | {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim"),
        (families.HYBRID | {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"model_type": "qwen3_5_text", "partial_rotary_factor": 2}, "partial_rotary_factor"),
        ({"model_type": "qwen3_5_text", "partial_rotary_factor": 0}, "partial_rotary_factor"),
        ({"model_type": "qwen3_5_moe"}, "'qwen3_5_moe' is not supported; .*qwen3_5_text"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be above 0"),
        ({"model_type": "gemma3_text", "query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ({"rope_theta": 0}, "RoPE parameters"),
        ({"rope_theta": float("nan")}, "RoPE parameters"),
        ({"rope_scaling": {"rope_type": ["yarn"]}}, "rope_type|valid llama config"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, fields, named):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | fields))
    with pytest.raises(InputError, match=named):
        read_architecture(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), ("{", "not valid JSON"), ("[]", "JSON object")]
)
def test_a_broken_config(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_architecture(tmp_path)


def test_longrope_ends_the_context_where_its_frequencies_would_change(tmp_path, caplog):
    folder = families.write_config(tmp_path, "phi3")
    assert read_architecture(folder).context_length == 128
    log_caveats(folder, "model.name", is_float16=False)
    assert "model.name uses LongRoPE, so its context is limited to 128 tokens" in caplog.text


def test_a_dense_model_may_have_a_field_about_routers(tmp_path):
    assert not read_architecture(tiny.write_config(tmp_path, output_router_logits=True)).experts


def test_which_of_qwens_layers_have_experts(tmp_path):
    fields = {"model_type": "qwen3_moe", "num_hidden_layers": 7, "decoder_sparse_step": 2}
    arch = read_architecture(tiny.write_config(tmp_path, **fields, mlp_only_layers=[3]))
    assert arch.sparse_layers == (1, 5) and not arch.experts.normalises


def test_a_text_config_may_leave_out_its_defaults(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 12, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    arch = read_architecture(tmp_path)
    assert (arch.head_size, arch.vocab_size, arch.tied) == (256, 262_208, True)
    assert set(range(12)) - set(arch.windowed_layers) == {5, 11}
    assert [arch.rope_in(layer).frequencies[0] for layer in (4, 5)] == [1, 1 / 8]
