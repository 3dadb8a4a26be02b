"""Whole runs, exports and adapters, for the blocks that Llama lacks. These need no torch."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from jgrpo import export
from jgrpo.batching.packing import Group, Sample
from jgrpo.config.flags import parse_flags
from jgrpo.config.sections.model import LoraConfig
from jgrpo.diagnostics import memory_plan
from jgrpo.learner.throughput import FlopCounter
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder
from jgrpo.models.hf.export import export_model
from jgrpo.models.hf.peft import lora_of, targets_of
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import param_shapes
from jgrpo.system import InputError, runtime
from jgrpo.training.setup.grpo import make_setup
from tests import runs, tiny
from tests.models import families


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "rank"),
    [
        ("olmo3", "1x2x2", 0),
        ("phi3", "2x1x2", 4),
        ("gemma3", "1x1x1", 4),
        ("gpt_oss", "1x2x2", 4),
        ("qwen3_5_text", "2x2x2", 4),
    ],
)
def test_a_run_with_kl_agrees_with_its_sampler_and_resumes_exactly(
    train, flags, tmp_path, family, mesh, rank
):
    runtime.make_room_for_programs()
    model, whole = families.write_model(tmp_path, family), tmp_path / "whole"
    settings = [f"model.name={model}", "data.eval=", "num_steps=4", "checkpoint.every=2"]
    settings += "loss.kl_coef=0.05", "rollout.max_new_tokens=24", "trainer.remat"
    settings += (f"lora.rank={rank}", "lora.base_dtype=float32") if rank else ()
    steps = train(whole, *settings, mesh=mesh)
    assert max(line["mismatch/mean_abs"] for line in steps) < 1e-5
    assert not any(line.get("experts/overruled") for line in steps)
    assert steps[0]["kl"] < 1e-8 < 1e-5 < steps[-1]["kl"]

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/4")
    train(resumed, *settings, mesh=mesh)
    assert runs.outcome(resumed) == runs.outcome(whole)
    export.main([f"--workdir={whole}"])
    assert (whole / "export-4/model.safetensors").read_bytes() == runs.outcome(whole)[2]
    assert read_architecture(whole / "export") == read_architecture(model)

    config, _ = parse_flags(flags(tmp_path / "plan", *settings, mesh=mesh))
    assert all(
        phase.peak > 0 for phase in memory_plan.phases(config, make_setup(config, jax.devices()))
    )


def test_an_export_keeps_the_vision_tower_as_it_was(tmp_path):
    source, target = families.write_model(tmp_path, "gemma3"), tmp_path / "export"
    export_model(tiny.load(source)[1], source, target, "bfloat16")
    before, after = (safetensors.numpy.load_file(f / "model.safetensors") for f in (source, target))
    assert after.keys() == before.keys()
    np.testing.assert_array_equal(
        after.pop("vision_tower.bias"), before["vision_tower.bias"], strict=True
    )
    assert {x.dtype.name for x in after.values()} == {"bfloat16"}
    assert json.loads((target / "config.json").read_text())["text_config"]["dtype"] == "bfloat16"
    assert (target / "preprocessor_config.json").exists()


def test_a_tensor_left_over_in_the_text_model_is_not_taken_for_the_towers(tmp_path):
    path = families.write_model(tmp_path, "gemma3") / "model.safetensors"
    extra = {"language_model.model.layers.2.input_layernorm.weight": np.ones(32, np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | extra, path)
    with pytest.raises(InputError, match=r"does not use: language_model\.model\.layers\.2"):
        tiny.load(path.parent)


def test_a_chat_template_that_only_the_processor_has_is_used_and_exported(tmp_path):
    source, (same, other) = families.write_model(tmp_path, "mistral3"), (tmp_path / x for x in "ab")
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    params, tokenizer = tiny.load(source)[1], Tokenizer(source)
    assert tokenizer.template == tiny.TEMPLATE
    export_model(params, source, same, "float32")
    assert Tokenizer(same).template == tiny.TEMPLATE
    tokenizer.use_template(tiny.CHATML, {})
    export_model(params, source, other, "float32", tokenizer=tokenizer)
    assert Tokenizer(other).template == tiny.CHATML
    assert not (other / "chat_template.json").exists()


def test_lora_targets_name_whole_matrices(tmp_path):
    model = Decoder(read_architecture(families.write_config(tmp_path, "phi3")))
    every = ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"]
    assert targets_of(lora_of(LoraConfig(rank=2), model)) == every
    with pytest.raises(InputError, match="has no v_proj, but " + ", ".join(every)):
        lora_of(LoraConfig(rank=2, targets=("o_proj", "v_proj")), model)


def test_flops_leave_out_the_keys_that_a_window_hides(tmp_path):
    arch = read_architecture(families.write_config(tmp_path, "olmo3"))
    full = dataclasses.replace(arch, window=None, windowed_layers=())
    groups = [Group(range(30), [Sample([first] * 11, [0.0] * 11, 1.0) for first in (1, 2)])]
    windowed, whole = (
        FlopCounter(model, param_shapes(model)).flops(groups)
        for model in map(Decoder, (arch, full))
    )
    hidden = sum(max(0, p + 1 - families.WINDOW) for p in [*range(40), *range(30, 40)])
    assert whole - windowed == 12 * arch.heads * arch.head_size * hidden
