"""Tests against real vLLM on the CPU. `make test-vllm` installs it."""

import contextlib
import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import jax
import numpy as np
import pytest

from jgrpo.config.flags import parse_flags
from jgrpo.engines.vllm.server import Server
from jgrpo.engines.vllm.sync_folder import SyncFolder
from jgrpo.learner.update import Updater
from jgrpo.models.families import TEXT_TYPES
from jgrpo.rollout import vllm
from jgrpo.system import InputError
from jgrpo.system.processes import guard
from jgrpo.training.kinds import grpo as training
from tests import runs, tiny
from tests.models import families
from tests.service import free_port
from tests.tools import episodes

pytestmark = pytest.mark.vllm
# 32 is the smallest head size that vLLM supports on a CPU.
FIELDS = {"architectures": ["LlamaForCausalLM"], "head_dim": 32}
PROCESSED = "--logprobs-mode", "processed_logprobs"
# vLLM has a fixed limit, and on a CPU it cannot reload experts that it has padded to 32.
_FOR_VLLM = {"gpt_oss": {"swiglu_limit": 7.0}, "qwen3_moe": {"moe_intermediate_size": 32}}
_FOR_VLLM["qwen3_5"] = {
    "rope_parameters": families.HYBRID["rope_parameters"] | {"mrope_section": [3, 3, 2]},
    "tie_word_embeddings": True,
}
ENVIRONMENT = {
    "VLLM_API_KEY": "sesame",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Served:
    """A `vllm serve` process. The constructor does not wait for it to be ready; a run does."""

    def __init__(self, model, *arguments, dev_mode="1"):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", model.parent / f"{port}.log"
        self._command = [os.environ["JGRPO_TEST_VLLM"], "serve", model, *arguments]
        self._command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=200"]
        self._command += ["--enforce-eager", "--dtype=float32", "--block-size=32"]
        self._environment = os.environ | {"VLLM_SERVER_DEV_MODE": dev_mode, "OMP_NUM_THREADS": "1"}
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        self._guard = guard(self._process.pid)

    def close(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._guard.communicate()

    def call(self, route, body=None):
        content = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.url + route, content, timeout=60) as reply:
            return json.load(reply)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield tiny.write_model(tmp_path_factory.mktemp("served"), **FIELDS)


@pytest.fixture(scope="module")
def server(model):
    with contextlib.closing(Served(model, *PROCESSED)) as served:
        yield served


@pytest.fixture
def train(model, files, tmp_path):
    def go(servers, *settings, model=model):
        own = "rollout.engine=vllm", "data.eval=", *(f"vllm.urls={s.url}" for s in servers)
        training.train(*parse_flags(runs.flags(model, files, tmp_path, *own, *settings)))
        return runs.lines(tmp_path / "metrics.jsonl")

    return go


def assert_learns_and_agrees(steps, limit):
    mismatches = [line["mismatch/mean_abs"] for line in steps]
    rewards = [round(line["reward/mean"], 2) for line in steps]
    print(f"rewards {rewards}, mismatch up to {max(mismatches):.1e}")
    assert max(mismatches) < limit, "the logprobs differ"
    assert rewards[-1] > rewards[0] + 0.3
    assert sum(line["updates/applied"] for line in steps) >= 5


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("rollout.temperature=0.7", "rollout.top_p=0.95", "rollout.top_k=20"),
        ("lora.rank=8", "lora.base_dtype=float32", "optimizer.learning_rate=2e-2"),
        (f"data.system_prompt={'abc ' * 25}",),  # Long enough to fill blocks of the prefix cache.
    ],
    ids=["plain", "truncated", "lora", "cached prefixes"],
)
def test_the_weights_move_far_and_the_logprobs_agree(train, server, settings):
    settings = "trainer.pack_length=128", *settings
    train([server], "num_steps=3", *settings)
    assert_learns_and_agrees(train([server], "num_steps=8", *settings), 1e-3)


@pytest.mark.parametrize("family", ["olmo3", "gemma3_text", "qwen3_moe", "gpt_oss", "qwen3_5"])
def test_other_families_agree_as_their_weights_move(train, tmp_path_factory, caplog, family):
    """vLLM runs Olmo through transformers' code, and Gemma through its own."""
    sizes = {"hidden_size": 128, "head_dim": 32, **families.UNTIED}
    sizes |= _FOR_VLLM.get(family, {})
    other = families.write_model(tmp_path_factory.mktemp(family), family, **sizes)
    text_only = ["--language-model-only"] * (family in TEXT_TYPES)
    with contextlib.closing(Served(other, *PROCESSED, *text_only)) as served:
        settings = "num_steps=3", "rollout.max_new_tokens=24", "optimizer.learning_rate=1e-3"
        # On a CPU, vLLM does not report its routing.
        steps = train([served], *settings, "rollout.replay_experts=false", model=other)
    assert all(line["updates/applied"] and line["entropy"] > 0.5 for line in steps)
    assert max(line["mismatch/mean_abs"] for line in steps) < 1e-5
    # The start-up check found these in the listing.
    assert not re.search("number of experts|convolution|linear values", caplog.text)


def test_without_sync_they_do_not(train, server):
    with pytest.raises(AssertionError, match="the logprobs differ"):
        assert_learns_and_agrees(train([server], "num_steps=8", "vllm.sync_every=99"), 0.06)


def test_a_managed_engine_in_bfloat16(train, files, tmp_path):
    own = f"vllm.executable={os.environ['JGRPO_TEST_VLLM']}", "vllm.enforce_eager"
    more = "model.dtype=bfloat16", f"data.eval={files}/eval.jsonl"
    _, *steps = train([], "num_steps=8", *own, *more)
    assert_learns_and_agrees(steps, 0.06)
    assert steps[-1]["eval/reward"] > 0.5
    port = re.search(r"--port (\d+)", (tmp_path / "vllm/engine-0.log").read_text())[1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(port)))


def test_tool_episodes_at_every_position(train, tmp_path, tmp_path_factory):
    caller = episodes.write_model(tmp_path_factory.mktemp("caller"), **FIELDS)
    with contextlib.closing(Served(caller, *PROCESSED)) as served:
        for syntax in ("tags", "template"):
            shutil.rmtree(tmp_path)
            train([served], *episodes.settings(caller, syntax), "num_steps=1", model=caller)
            episodes.check_first_step(caller, tmp_path, syntax)


def test_a_whole_step_runs_inside_jit(model, server):
    example = runpy.run_path(Path(__file__).parents[3] / "experiments/jitted_grpo.py")
    results = example["train"](str(model), server.url, 6, 1e-2, "float32")
    print(results)
    assert results["mismatch"].max() < 1e-3 and results["reward"][-1] > results["reward"][0] + 0.3


def test_aborted_responses_go_on_and_end_where_the_native_engines_would(model, server):
    decoder, params = tiny.load(model)
    prompt, stop, aborted, is_done = [1, 5, 6], ["22", "2 ", "s"], [], threading.Event()

    def keep_aborting():
        while not is_done.wait(0.05):
            aborted.append(server.call("/abort_requests", {})["aborted"])

    sizes = {"group_size": 32, "max_prompt_tokens": 3, "max_new_tokens": 40}
    with vllm.connect(model, server.url, **sizes, stop=stop) as generate:
        inputs = jax.random.key(0), np.array([prompt]), np.array([3])
        drawn = [jax.device_get(generate(params, *inputs)) for _ in range(2)]
        np.testing.assert_array_equal(drawn[0].tokens, drawn[1].tokens)
        aborter = threading.Thread(target=keep_aborting, daemon=True)
        aborter.start()
        try:
            # An abort may hit nothing, so repeat. An aborted response continues with a new seed,
            # which changes its tokens.
            while len(drawn) < 50 and (drawn[-1].tokens == drawn[0].tokens).all():
                drawn.append(jax.device_get(generate(None, *inputs)))
        finally:
            is_done.set()
            aborter.join()
    assert sum(aborted) and (drawn[-1].tokens != drawn[0].tokens).any()
    endings = set()
    both = jax.tree.map(lambda *x: np.hstack(x)[0], drawn[0], drawn[-1])
    for tokens, logprobs, mask, is_truncated in zip(*both, strict=True):
        ours = jax.nn.log_softmax(tiny.logits(decoder, params, [*prompt, *tokens]))[2:-1]
        np.testing.assert_allclose(logprobs, ours[np.arange(40), tokens] * mask, atol=1e-4)
        text = "".join(tiny.VOCABULARY[token] for token in tokens[mask])
        ending = re.search("22|2 |s|<end>", text)
        assert is_truncated == (not ending)
        assert not ending or ending.end() > len(text) - len(tiny.VOCABULARY[tokens[mask][-1]])
        endings.add(ending and ending[0])
    assert endings >= {"s", "<end>"} and endings & {"22", "2 "}


def test_weights_change_in_flight(train, server, tmp_path):
    settings = "stream.async_steps=2", "stream.inflight_updates", "rollout.max_new_tokens=48"
    steps = train([server], "num_steps=10", *settings, "optimizer.learning_rate=3e-3")
    versions = [trace["weight_versions"] for trace in runs.outcome(tmp_path)[1]]
    assert any(len(set(own)) > 1 for own in versions) and all(v == sorted(v) for v in versions)
    assert max(line["staleness/max"] for line in steps) == 2
    assert not any(line["groups/failed"] for line in steps)


def test_a_server_is_killed_and_restarted(train, model, server, tmp_path, monkeypatch, caplog):
    with contextlib.closing(Served(model)) as other:
        with pytest.raises(InputError, match="--logprobs-mode is raw_logprobs"):
            train([other], "rollout.temperature=0.9")
        updates = []

        def update(*arguments, real=Updater.update):
            updates.append(1)
            if len(updates) == 4:
                caplog.clear()
                other.start()
                for _ in range(1200):
                    if f"{other.url} is back" in caplog.text:
                        break
                    time.sleep(0.1)
                assert other.call("/weight_info")["weight_version"].endswith("-3")
            return real(*arguments)

        async def call(self, route, *more, real=Server.call, **options):
            if len(updates) == 2 and (self.url, route) == (other.url, "/v1/completions"):
                threading.Timer(0.02, other.close).start()
            return await real(self, route, *more, **options)

        monkeypatch.setattr(Updater, "update", update)
        monkeypatch.setattr(Server, "call", call)
        steps = train([server, other], "num_steps=8")
        after_restart = other.log.read_text().rpartition("Started server process")[2]
    assert_learns_and_agrees(steps, 1e-3)
    assert [line["vllm/servers"] for line in steps] == [2, 2, 1, 2, 2, 2, 2, 2]
    assert steps[2]["vllm/retries"] and not any(line["groups/failed"] for line in steps)
    assert [trace["rollout_id"] for trace in runs.outcome(tmp_path)[1]] == list(range(8 * 32))
    assert after_restart.index("/update_weight_version") < after_restart.index("/v1/completions")


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"num_hidden_layers": 3}, (), "its last layer is 1, not 2"),
        ({"intermediate_size": 64, "attention_bias": True}, (), "MLP size is 48, not 64.*bias"),
        ({"rope_theta": 10.0}, (), "logprobs of vLLM .* differ"),
        ({}, ("rollout.max_new_tokens=200", "trainer.pack_length=256"), "--max-model-len is 200"),
    ],
)
def test_another_model_or_a_short_context_is_refused(
    train, server, tmp_path_factory, fields, settings, message
):
    other = tiny.write_model(tmp_path_factory.mktemp("other"), **FIELDS, **fields)
    with pytest.raises(InputError, match=f"(?s){message}.*vllm serve {other} --dtype float32"):
        train([server], *settings, model=other)
    assert server.call("/is_paused") == {"is_paused": False}


def test_another_tokenizer_is_refused(train, model, server, tmp_path_factory):
    other = shutil.copytree(model, tmp_path_factory.mktemp("other") / "model")
    content = json.loads((other / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="its tokenizer is not"):
        train([server], model=other)


def test_a_folder_that_it_cannot_see_is_refused_and_it_lives(train, server, monkeypatch):
    @contextlib.contextmanager
    def opened_elsewhere(_):
        yield

    with monkeypatch.context() as patch, pytest.raises(InputError, match="it cannot see"):
        patch.setattr(SyncFolder, "opened", opened_elsewhere)
        train([server])
    assert train([server], "num_steps=1")[0]["mismatch/mean_abs"] < 1e-3


def test_missing_control_routes_are_named(train, model):
    with (
        contextlib.closing(Served(model, *PROCESSED, dev_mode="0")) as plain,
        pytest.raises(InputError, match=r"(?s)it lacks routes.*VLLM_SERVER_DEV_MODE=1 vllm serve"),
    ):
        train([plain])
