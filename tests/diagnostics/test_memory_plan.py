"""`python -m jgrpo.plan`, and a run that exhausts its memory."""

import logging
import os
import re
import resource
import subprocess
import sys

import jax
import pytest

from jgrpo.config.flags import parse_flags
from jgrpo.diagnostics import memory_plan, topology
from jgrpo.diagnostics.least_time import sampling_seconds, update_seconds
from jgrpo.engines.sampling import Sampling
from jgrpo.models.chips import CHIPS
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError
from jgrpo.training.setup.grpo import make_setup
from jgrpo.training.setup.programs import update_calls
from jgrpo.training.setup.residents import residents_of
from tests import runs, tiny

MATRICES, VECTORS = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32) + 28 * 32, 5 * 32


def command(name, *arguments, before=(), **environment):
    line = [*before, sys.executable, "-m", f"jgrpo.{name}", *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.slow
def test_the_plan_counts_each_array_and_program(flags, tmp_path):
    settings = "loss.kl_coef=0.1", "trainer.epochs=2", "data.eval=", "num_steps=1"
    config, _ = parse_flags(flags(tmp_path, *settings, "model.dtype=bfloat16", mesh="1x2x1"))
    update, sampling = memory_plan.phases(config, make_setup(config, jax.devices()))
    weights = 4 * (MATRICES // 2 + VECTORS)
    assert update.arrays == {
        "trained weights": weights,
        "Adam's moments": 2 * weights + 4,
        "frozen weights": 0,
        "KL reference": MATRICES + 4 * (28 * 16 + VECTORS),
        "gradient": weights,
    }
    assert sampling.arrays["bfloat16 weights"] == MATRICES
    assert sampling.arrays["KV cache"] == (4 * 2 + 16 * 2) * 8 * 2 * 2 * 16 * 2
    programs = [*update.programs, *sampling.programs]
    names = ["gradient", "optimizer", "old policy", "reference", "prefill", "decode"]
    assert [program.name for program in programs] == names
    assert programs[0].extra > 64 * 48 * 4


@pytest.mark.parametrize(("capacity", "fits"), [(2**30, True), (10**5, False)])
def test_it_says_what_to_change_and_needs_no_weights(
    monkeypatch, flags, tmp_path, caplog, capacity, fits
):
    caplog.set_level(logging.INFO, "jgrpo")
    folder = tiny.write_config(tmp_path / "model")
    sizes = "trainer.microbatch_size=5", "trainer.remat=false"
    config, _ = parse_flags(flags(tmp_path, f"model.name={folder}", *sizes))
    hardware = topology.Hardware(jax.devices(), capacity)
    monkeypatch.setattr(memory_plan, "local_hardware", lambda: hardware)
    assert memory_plan.show_memory_plan(config, None) == fits
    assert "evaluation, in GiB on each device" in caplog.text
    for text in ("DOES NOT FIT", "trainer.remat", "microbatch_size than 5", "rollout.cache_gib"):
        assert (text in caplog.text) != fits


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("h1000", "like t4, h100:8, v6e-16"),
        ("v9-8", "with one of t4, l4"),
        ("t4:0", "like t4"),
        ("v6e-3", "v6e-4, "),
        ("a100-80", "could be a count or a size"),
        ("v4:999x999", "at most 16,384"),
    ],
)
def test_an_unknown_topology(name, message):
    with pytest.raises(InputError, match=message):
        topology.named_hardware(name)


@pytest.mark.parametrize(
    ("name", "devices", "attention", "capacity"),
    [
        ("T4", "float16 on 1 x Tesla T4", "blockwise XLA", 0.75 * 15),
        ("a100-80gb:4", "bfloat16 on 4 x NVIDIA A100-SXM4-80GB", "cuDNN", 0.75 * 80),
        ("h100-16", "bfloat16 on 16 x NVIDIA H100", "cuDNN", 0.75 * 79.6),
        ("v5p-64", "bfloat16 on 32 x TPU v5,", "the fused TPU kernel", 95.74),
        ("v6e:16x16", "256 x TPU v6 lite, as data x fsdp x tensor = 8x32x1", "the fused", 31.25),
    ],
)
def test_a_plan_for_absent_devices(flags, tmp_path, caplog, name, devices, attention, capacity):
    settings = "model.dtype=auto", "loss.kl_coef=0.1", "lora.rank=2"
    config, _ = parse_flags(flags(tmp_path, *settings, mesh=None))
    assert memory_plan.show_memory_plan(config, name)
    for text in devices, f"attention: {attention}", f"of {capacity:.2f}: fits", "are estimates":
        assert text in caplog.text
    assert caplog.text.count("least time") == 3


def test_the_least_times_by_hand(tiny_model):
    model, params = tiny_model
    chip = CHIPS["t4"]._replace(gigabytes_per_second=1, float32_teraflops=1e-3)
    sizes = {"group_size": 2, "max_new_tokens": 4, "slots": 4, "max_prompts": 3}
    sampling = Sampling(distribution=Distribution(), eos_ids=(), max_prompt_tokens=16, **sizes)
    step = {"prompts": 3, "length": 5}
    pairs, head = 15 + 2 * (6 + 7 + 8), 28 * 32
    flops = 3 * (6 * (11 * (MATRICES - head) + 8 * head) + 12 * 2 * 32 * pairs)
    assert update_seconds(chip, model, params, sampling, **step) == pytest.approx(flops / 1e9)
    assert sampling_seconds(chip, model, sampling, **step) == pytest.approx(flops / 3e9)
    # Six responses take two turns in the slots. A token's keys and values are 256 bytes.
    read = 8 * 4 * (MATRICES + VECTORS) + 256 * 4 * (3 * 5 + 6 * 2)
    quick = chip._replace(float32_teraflops=1)
    assert sampling_seconds(quick, model, sampling, **step) == pytest.approx(read / 1e9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "layers", "vocabulary", "settings"),
    [
        (128, 20, 2000, ["trainer.remat"]),  # So deep that XLA would interleave the layers.
        (512, 3, 50_000, ["model.dtype=bfloat16"]),
        (2048, 2, 32_000, ["trainer.microbatch_size=2"]),
    ],
)
def test_the_formulas_are_near_the_compiler(flags, tmp_path, hidden, layers, vocabulary, settings):
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": vocabulary}
    folder = tiny.write_config(tmp_path / "model", num_hidden_layers=layers, **sizes)
    settings = f"model.name={folder}", "data.eval=", "trainer.pack_length=2048", *settings
    config, _ = parse_flags(flags(tmp_path, *settings))
    setup = make_setup(config, jax.devices())
    ours, theirs = (next(memory_plan.phases(config, setup, compiles=x)) for x in (False, True))
    print(f"ratio: {ours.peak / theirs.peak:.3f}")
    assert ours.peak == pytest.approx(theirs.peak, rel=0.15)
    assert theirs.programs[0].extra > 0.25 * theirs.peak  # The arrays alone would not pass.


def test_an_accelerator_can_compile_ahead_for_a_short_last_micro_batch(flags, tmp_path):
    config, _ = parse_flags(flags(tmp_path, "trainer.pack_length=1024"))
    setup = make_setup(config, jax.devices())
    calls = update_calls(setup, residents_of(config, setup), config.trainer, every_length=True)
    packs = [call.arguments[2] for call in calls if call.name == "gradient"]
    assert [x.tokens.shape[1] for x in packs] == [1024, 512]


@pytest.mark.slow
def test_a_run_that_is_out_of_memory_gives_the_advice(flags, tmp_path):
    settings = "num_steps=1", "data.eval=", "trainer.pack_length=4096", "trainer.logit_chunk=4096"
    wide = tiny.write_model(tmp_path, vocab_size=2**20, hidden_size=8, num_hidden_layers=1)
    settings += f"model.name={wide}", "trainer.microbatch_size=64", "rollout.prompts_per_step=1"
    process = runs.launch(flags(tmp_path / "run", *settings, reward="some"))
    process.rlimit(resource.RLIMIT_AS, (2**37, 2**37))  # The logits alone would take 2**40 bytes.
    status, output = runs.finish(process)
    assert (status, "Traceback" in output) == (1, False), output
    assert "error: a device is out of memory" in output
    assert "a lower --config.trainer.logit_chunk than 4096" in output


@pytest.mark.tpu_compile
class TestForTpus:
    @pytest.fixture
    def plan(self, flags, tmp_path):
        def go(name, *settings, **fields):
            sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1} | fields
            folder = tiny.write_config(tmp_path / "model", **sizes)
            settings = f"model.name={folder}", "data.eval=", "trainer.pack_length=1024", *settings
            arguments = flags(tmp_path, "rollout.max_new_tokens=200", *settings, mesh=None)
            result = command("plan", f"--topology={name}", *arguments, before=["unshare", "-rn"])
            print(result.stdout)
            return result

        return go

    @pytest.mark.parametrize(
        ("name", "settings"),
        [
            ("v5e-1", ["model.dtype=float32"]),
            ("v6e:2x4", ["model.dtype=auto", "mesh.data=2", "mesh.tensor=2", "lora.rank=8"]),
        ],
    )
    def test_update_and_decode_compile_with_the_fused_kernel(self, plan, name, settings):
        result = plan(name, "trainer.remat", *settings)
        assert (result.returncode, "nvoluntary" in result.stderr) == (0, False), result.stderr
        for pattern in ("gradient program .* fused kernel", "decode program", "The run fits"):
            assert re.search(pattern, result.stdout)

    def test_a_program_that_the_compiler_refuses(self, plan):
        slots = "rollout.slots=262144", "rollout.prompts_per_step=32768"
        result = plan("v5e-1", "model.dtype=auto", *slots)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
        assert re.search("decode program .* too large to compile", result.stdout)
        assert "a lower --config.rollout.slots than 262144" in result.stdout
