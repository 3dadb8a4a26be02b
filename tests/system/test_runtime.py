import os
import sys

import jax
import numpy as np
import pytest

from jgrpo.system import runtime


def test_deterministic_adds_to_the_users_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    monkeypatch.setitem(sys.modules, "jax_plugins", None)  # As if no GPU plugin were installed.
    runtime.configure_process()
    assert os.environ["XLA_FLAGS"] == "--mine"
    runtime.configure_process(deterministic=True)
    assert os.environ["XLA_FLAGS"].startswith("--mine --xla_gpu_deterministic_ops=true")


def test_with_a_gpu_plugin_triton_is_off_unless_the_user_chose(monkeypatch, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    flag = "--xla_gpu_enable_triton_gemm"
    for given, expected in ("--mine", f"--mine {flag}=false"), (f"{flag}=true", f"{flag}=true"):
        monkeypatch.setenv("XLA_FLAGS", given)
        runtime.configure_process()
        runtime.configure_process()
        assert os.environ["XLA_FLAGS"] == expected


def test_only_options_that_this_xla_knows_are_used():
    cpu = jax.devices("cpu")[0]
    assert not runtime._is_known("xla_cpu_no_such_option", "1", cpu)
    assert "xla_cpu_scheduler_type" in runtime.compiler_options(cpu, saves_memory=True)


@pytest.mark.slow  # It needs Linux.
def test_dropping_programs_frees_their_memory_maps(tmp_path, monkeypatch):
    def maps():
        return runtime._MAPS.read_text().count("\n")

    program = jax.jit(lambda x: x + 1)
    jax.clear_caches()
    before = maps()
    for length in range(1, 41):
        program(np.zeros(length))
    taken = maps() - before
    (limit := tmp_path / "limit").write_text(str(maps()))
    monkeypatch.setattr(runtime, "_MAP_LIMIT", limit)
    runtime.make_room_for_programs()
    assert taken >= 40 and maps() - before < taken / 2
