import os

from jgrpo import runtime


def test_deterministic_adds_to_the_users_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    runtime.configure_process()
    assert os.environ["XLA_FLAGS"] == "--mine"
    runtime.configure_process(deterministic=True)
    assert os.environ["XLA_FLAGS"].startswith("--mine --xla_gpu_deterministic_ops=true")
