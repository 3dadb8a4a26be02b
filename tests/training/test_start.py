"""What a run loads at its start, and what it does not."""

import subprocess
import sys

import jax
import pytest

from jgrpo.config.flags import parse_flags
from jgrpo.models.hf.export import export_model
from jgrpo.training.setup.grpo import make_setup
from jgrpo.training.weights.pretrained import Pretrained
from tests import tiny


@pytest.fixture
def loaded(flags, tiny_folder, tiny_model, tmp_path):
    def go(stored, *settings):
        export_model(tiny_model[1], tiny_folder, model := tmp_path / stored, stored)
        settings += f"model.name={model}", "model.dtype=bfloat16", "loss.kl_coef=0.1"
        config, _ = parse_flags(flags(tmp_path / "run", *settings))
        setup = make_setup(config, jax.devices())
        return setup.model, Pretrained(config, setup, needs_reference=True)

    return go


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_the_reference_holds_a_tied_embedding_twice_only_if_rounding_changes_it(loaded, stored):
    model, pretrained = loaded(stored)
    assert ("lm_head" in pretrained.reference) == (stored == "float32")
    table = pretrained.reference["embed_tokens"]["weight"]
    assert table.dtype == stored
    assert (table == pretrained.trained()["embed_tokens"]["weight"]).all()
    assert tiny.logits(model, pretrained.reference, [1, 5, 6]).dtype == "float32"


def test_with_lora_the_reference_is_the_frozen_weights_themselves(loaded):
    _, pretrained = loaded("bfloat16", "lora.rank=2")
    pairs = zip(*map(jax.tree.leaves, (pretrained.reference, pretrained.frozen)), strict=True)
    assert all(a is b for a, b in pairs)


def test_a_plain_run_imports_nothing_for_atropos_or_vllm_servers():
    code = "import sys, jgrpo.training.kinds.grpo; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jgrpo.training.run" in modules
    assert not {"jgrpo.atropos", "jgrpo.engines.vllm.engine"} & set(modules)
