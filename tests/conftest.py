import os

import jax
import pytest

from jgrpo import runtime

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
runtime.configure_process()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    from tests import tiny

    return tiny.load(tiny_folder)
