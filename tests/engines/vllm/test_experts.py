"""Mixtures of experts on mock servers, since vLLM reports no routing on a CPU."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jgrpo.rollout import vllm
from jgrpo.system import InputError
from tests import tiny
from tests.models import families


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture
def server(mocks, model):
    (server,) = mocks(1, model)
    listing = server.get_model_inspection().replace("(0-1): 2 x", "(0, 2): 2 x")
    listing += "(gate): Linear(output_features=6)\n(1): Layer((q_norm): RMSNorm())"
    server.get_model_inspection = lambda: listing
    return server


@pytest.mark.slow
def test_the_servers_routing_is_replayed(server, model, run):
    # The middle layer is dense. Each response takes three requests.
    server.routes = lambda inputs: np.tile(np.uint8([[5, 1], [0, 0], [2, 3]]), (inputs, 1, 1))
    server.token_limit = 3
    (line,) = run([server], f"model.name={model}", "num_steps=1", reward="some")
    assert (line["experts/max_load"], line["experts/idle"]) == (3, pytest.approx(4 / 6))
    assert line["experts/overruled"] > 0.3
    assert server.loaded[0]["model.layers.2.mlp.experts.5.up_proj.weight"].shape == (16, 32)


def test_a_server_that_reports_no_routing_is_refused(server, model, run):
    with pytest.raises(InputError, match=r"(?s)for rollout.replay_experts.*serve .*routed-experts"):
        run([server], f"model.name={model}", "num_steps=1")


def test_a_server_with_other_experts_is_refused(server, run, tmp_path_factory):
    other = families.write_model(tmp_path_factory.mktemp("other"), "qwen3_moe", num_experts=4)
    with pytest.raises(InputError, match="its number of experts is 6, not 4"):
        run([server], f"model.name={other}", "num_steps=1")


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [("qwen3_moe", "1.up_proj.weight", (16, 32)), ("gpt_oss", "1.gate_up_proj", (32, 64))],
)
def test_generate_takes_a_files_experts_and_the_decoders(mocks, tmp_path, family, name, shape):
    (server,) = mocks(1, folder := families.write_model(tmp_path, family))
    server.get_model_inspection = lambda: "(q_norm)" * (family == "qwen3_moe")
    sizes = {"group_size": 1, "max_prompt_tokens": 2, "max_new_tokens": 2}
    with vllm.connect(folder, server.url, **sizes, sync_dir=tmp_path) as generate:
        for params in load_file(folder / "model.safetensors"), tiny.load(folder)[1]:
            generate(params, jax.random.key(0), np.array([[5, 6]]), np.array([2]))
    tiny.assert_trees_close(*server.loaded, atol=0)
    assert server.loaded[0][f"model.layers.0.mlp.experts.{name}"].shape == shape


def test_mxfp4_must_be_expanded_first(mocks, run, tmp_path_factory):
    model = families.in_mxfp4(families.write_model(tmp_path_factory.mktemp("oss"), "gpt_oss"))
    with pytest.raises(InputError, match="would keep this model's experts in MXFP4"):
        run(mocks(1), f"model.name={model}", "num_steps=1")
