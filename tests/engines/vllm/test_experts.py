"""Mixtures of experts on mock servers, since vLLM reports no routing on a CPU."""

import numpy as np
import pytest

from jgrpo.system import InputError
from tests.models import families


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture
def server(mocks, model):
    (server,) = mocks(1, model)
    listing = server.get_model_inspection().replace("(0-1): 2 x", "(0, 2): 2 x")
    server.get_model_inspection = lambda: f"{listing}(1): Layer((q_norm): RMSNorm())"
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


def test_mxfp4_must_be_expanded_first(mocks, run, tmp_path_factory):
    model = families.in_mxfp4(families.write_model(tmp_path_factory.mktemp("oss"), "gpt_oss"))
    with pytest.raises(InputError, match="would keep this model's experts in MXFP4"):
        run(mocks(1), f"model.name={model}", "num_steps=1")
