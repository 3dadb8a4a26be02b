"""The sizes that a run chooses for itself."""

import json

import jax
import pytest

from jgrpo.config.flags import parse_flags
from jgrpo.config.keys import replace_keys
from jgrpo.diagnostics.memory_plan import phases
from jgrpo.models.chips import CHIPS
from jgrpo.system import InputError, runtime
from jgrpo.training.setup import pins, sft
from jgrpo.training.setup.grpo import make_setup
from jgrpo.training.setup.out_of_memory import advice
from jgrpo.training.setup.sizes import fitted
from tests import runs, tiny

SMALL = {"vocab_size": 150_000, "hidden_size": 1024, "intermediate_size": 3072}
SMALL |= {"num_hidden_layers": 28, "max_position_embeddings": 8192}


@pytest.fixture
def chosen(flags, tmp_path):
    def go(gibibytes, *settings):
        folder = tiny.write_config(tmp_path / "model", **SMALL)
        sizes = "trainer.pack_length=2048", "rollout.max_new_tokens=2000", "model.dtype=auto"
        step = f"model.name={folder}", "rollout.prompts_per_step=64", "data.eval="
        config, _ = parse_flags(flags(tmp_path, *sizes, *step, *settings))
        config, setup = fitted(
            config, make_setup(config, [CHIPS["h100"]]), capacity=int(gibibytes * 2**30)
        )
        trainer = config.trainer
        assert (setup.microbatch_rows, setup.model.remat) == (
            trainer.microbatch_size,
            trainer.remat,
        )
        assert setup.logit_chunk == trainer.logit_chunk
        peak = max(phase.peak for phase in phases(config, setup, compiles=False)) / 2**30
        return config, setup, peak

    return go


def test_less_memory_gets_smaller_sizes_that_still_fit(chosen):
    seen = []
    for gibibytes in 140, 60, 30, 12:
        config, setup, peak = chosen(gibibytes)
        assert peak < gibibytes
        seen.append((config.trainer.remat, config.trainer.microbatch_size, setup.sampling.slots))
    remats, sizes, slots = zip(*seen, strict=True)
    assert remats == (False, False, False, True)
    assert sizes[0] > sizes[1] > sizes[2] > sizes[3] == 1
    assert slots == (256,) * 4


def test_slots_that_the_cache_cannot_serve_are_left_out(chosen):
    # A token takes 56 KiB, so a GiB holds 72 responses of 256 tokens with their share of a prompt.
    config, setup, _ = chosen(60, "rollout.cache_gib=1")
    assert config.rollout.slots == setup.sampling.slots == 64


def test_a_small_step_is_not_padded_to_a_large_micro_batch(chosen):
    config, *_ = chosen(140, "rollout.prompts_per_step=1", "rollout.group_size=2")
    assert config.trainer.microbatch_size == 1


def test_what_the_user_sets_is_kept_and_the_rest_makes_room(chosen, caplog):
    config, setup, _ = chosen(24, "trainer.microbatch_size=8", "rollout.slots=500")
    assert (setup.microbatch_rows, setup.sampling.slots, setup.model.remat) == (8, 500, True)
    assert "sizes: trainer.remat=True, trainer.logit_chunk=" in caplog.text
    assert "a lower --config.trainer.microbatch_size than 8" in advice(config, setup)
    assert not chosen(12, "trainer.remat=false")[1].model.remat


def test_advice_for_supervised_training_names_its_keys(tiny_folder, files, tmp_path):
    config, _ = parse_flags(runs.sft_flags(tiny_folder, tmp_path, files / "chats.jsonl"), "sft")
    text = advice(*fitted(config, sft.make_setup(config, [CHIPS["t4"]]), capacity=2**30))
    assert "a lower --config.sft.max_tokens" in text
    assert "rollout" not in text


@pytest.mark.slow
def test_a_resume_keeps_its_sizes_unless_the_devices_change(train, tmp_path, monkeypatch, caplog):
    def sizes(name):
        config = json.loads((tmp_path / name / "config.json").read_text())
        return config["trainer"]["remat"], config["rollout"]["slots"]

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "capacity", lambda: 1)
        train(tmp_path / "whole", "data.eval=", "num_steps=3")
        train(tmp_path / "resumed", "data.eval=", "num_steps=2")
    assert sizes("resumed") == (True, 2)
    train(tmp_path / "resumed", "data.eval=", "num_steps=3")
    assert runs.outcome(tmp_path / "resumed") == runs.outcome(tmp_path / "whole")
    assert sizes("resumed") == (True, 2)

    monkeypatch.setattr(pins, "devices_at_hand", lambda: "1 x Tesla T4")
    train(tmp_path / "resumed", "data.eval=", "num_steps=4")
    assert sizes("resumed") == (False, 64)
    assert "trainer.remat was True and is now False" in caplog.text


def sized(flags, folder, *settings, capacity=2**34, **options):
    config, _ = parse_flags(flags(folder, "data.eval=", *settings, **options))
    return fitted(config, make_setup(config, jax.devices()), capacity=capacity)


def test_one_cpu_gets_two_lanes_for_long_packs_if_they_fit(flags, tmp_path):
    config, setup = sized(flags, tmp_path, long := "trainer.pack_length=512")
    assert config.trainer.lanes == 2
    assert "--config.trainer.lanes=1" in advice(config, setup)
    peak = next(phases(config, setup, compiles=False)).peak
    trainer = sized(flags, tmp_path, long, capacity=peak)[0].trainer
    assert (trainer.lanes, trainer.remat) == (1, False)
    assert sized(flags, tmp_path)[0].trainer.lanes == 1
    assert sized(flags, tmp_path, long, mesh="2x1x1")[0].trainer.lanes == 1
    with pytest.raises(InputError, match="lanes above 1 needs a mesh of one CPU device"):
        sized(flags, tmp_path, "trainer.lanes=2", mesh="2x1x1")


def test_a_start_that_all_prompts_share_lengthens_the_packs(flags, tmp_path):
    model = tiny.write_config(tmp_path / "model", max_position_embeddings=2048)
    settings = f"model.name={model}", "rollout.prompts_per_step=16", "rollout.max_new_tokens=20"

    def pack_length(shared):
        config, _ = parse_flags(flags(tmp_path, *settings, f"data.system_prompt={'1' * shared}"))
        config = replace_keys(config, {"trainer.pack_length": None})
        return make_setup(config, jax.devices()).pack_length

    assert pack_length(10) == 512
    assert 4 * 300 < pack_length(300) < 4 * 330  # The template adds a few tokens to the start.


@pytest.mark.slow
def test_a_run_in_lanes_resumes_exactly(train, tmp_path):
    settings = "data.eval=", "trainer.lanes=2", "trainer.pack_length=24", "loss.entropy_coef=0.01"
    lines = train(tmp_path / "whole", *settings, "num_steps=4")
    assert min(line["packs"] for line in lines) > 2
    for steps in 2, 4:
        train(tmp_path / "resumed", *settings, f"num_steps={steps}")
    assert runs.outcome(tmp_path / "resumed") == runs.outcome(tmp_path / "whole")
