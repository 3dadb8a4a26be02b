import functools
import logging
import os

import huggingface_hub.constants
import jax
import pytest

from jgrpo.config.flags import parse_flags
from jgrpo.system import runtime
from tests import runs

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"  # For the runs that tests launch.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"
# Otherwise `datasets` reports every load to the hub, even a local one.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
runtime.configure_process()


@pytest.fixture(scope="session", autouse=True)
def _own_data_cache(tmp_path_factory):
    """Keeps tokenised data out of the user's cache, but still uses it for compiled programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.values["jax_compilation_cache_dir"])
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _room_for_programs():
    """A worker compiles more programs than a process can hold, and most tests bypass the API."""
    runtime.make_room_for_programs()


@pytest.fixture(autouse=True)
def _messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jgrpo"), "propagate", True)
    # Undoes the handlers that a command adds.
    monkeypatch.setattr(logging.getLogger("jgrpo"), "handlers", [])
    caplog.set_level(logging.INFO, "jgrpo")


@pytest.fixture
def widths(monkeypatch):
    """Records the number of slots in each call of `decode` that had an active slot."""
    from jgrpo.engines.native import decoding

    def decode(*arguments, real=decoding.decode):
        if (active := arguments[5].rows.active).any():
            seen.append(len(active))
        return real(*arguments)

    seen = []
    decode.lower = decoding.decode.lower  # A run compiles it ahead.
    monkeypatch.setattr(decoding, "decode", decode)
    return seen


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    from tests import tiny

    return tiny.load(tiny_folder)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return runs.write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="session")
def flags(tiny_folder, files):
    return functools.partial(runs.flags, tiny_folder, files)


@pytest.fixture(scope="session")
def train(flags):
    from jgrpo.training.kinds import grpo

    def go(folder, *more, **options):
        grpo.train(*parse_flags(flags(folder, *more, **options)))
        return runs.lines(folder / "metrics.jsonl")

    return go


@pytest.fixture(scope="session")
def fine_tune(tiny_folder, files):
    from jgrpo.training.kinds import sft

    def go(folder, *more, data=files / "chats.jsonl", **options):
        sft.train(*parse_flags(runs.sft_flags(tiny_folder, folder, data, *more, **options), "sft"))
        return runs.lines(folder / "metrics.jsonl")

    return go


@pytest.fixture(scope="session")
def finished(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, "num_steps=20", "eval.every=8", "checkpoint.every=6")
    return folder
