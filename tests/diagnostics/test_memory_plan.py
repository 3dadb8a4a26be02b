"""`python -m jgrpo.plan` and `python -m jgrpo.check`, and a run that exhausts its memory."""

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
from jgrpo.system import InputError
from jgrpo.training.setup.grpo import make_setup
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
    config, _ = parse_flags(flags(tmp_path, f"model.name={folder}", "trainer.microbatch_size=5"))
    hardware = topology.Hardware(jax.devices(), capacity)
    monkeypatch.setattr(memory_plan, "local_hardware", lambda: hardware)
    assert memory_plan.show_memory_plan(config, None) == fits
    assert "evaluation, in GiB on each device" in caplog.text
    for text in ("DOES NOT FIT", "trainer.remat", "microbatch_size than 5", "rollout.cache_gib"):
        assert (text in caplog.text) != fits


@pytest.mark.parametrize(
    ("name", "message"), [("h100", "like v6e-16"), ("v9-8", "like v6e-16"), ("v6e-3", "v6e-4, ")]
)
def test_an_unknown_topology(name, message):
    with pytest.raises(InputError, match=message):
        topology.tpu_slice(name)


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


@pytest.mark.slow
def test_the_check_command():
    result = command("check", "--layers=1", "--tokens=64", "--slots=2", HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert re.search(r"attention: blockwise XLA\ndecode: .* tokens/s\nupdate: .*%", result.stdout)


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
