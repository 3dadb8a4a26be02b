"""Multi-host runs: two real processes on loopback, with two simulated devices each."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from jgrpo.config.sections.model import HostsConfig
from jgrpo.models.hf.export import export_model
from jgrpo.system import InputError, cluster, hosts
from tests import runs, tiny
from tests.engines.vllm.mock import Mock
from tests.runs import lines, outcome
from tests.service import free_port

multihost = pytest.mark.multihost
SETTINGS = "stream.active_sampling", "checkpoint.every=2", "data.eval=", "hosts.timeout=20"


@pytest.fixture
def launch(flags):
    """Starts both processes. `second` holds settings that only process 1 gets."""
    with contextlib.ExitStack() as stack:

        def go(folder, *settings, second=(), slurm=False, cwds=(None, None), **options):
            address = f"127.0.0.1:{free_port()}"
            processes = []
            for index, cwd in enumerate(cwds):
                own = [f"hosts.coordinator={address}", "hosts.count=2", f"hosts.index={index}"]
                environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
                if slurm:
                    own, environment = [], environment | slurm_task(index, address)
                own += second * index
                arguments = flags(folder, *SETTINGS, *settings, *own, **{"mesh": None} | options)
                processes.append(runs.launch(arguments, env=environment, cwd=cwd))
                stack.callback(lambda p=processes[-1]: p.poll() is None and p.kill())
            return processes

        yield go


def slurm_task(index, address):
    names = "JOB_ID", "STEP_NODELIST", "STEP_NUM_TASKS", "NTASKS", "PROCID", "LOCALID"
    values = 1, "127.0.0.1", 2, 2, index, index
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)} | {
        "JAX_COORDINATOR_PORT": address.partition(":")[2],
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }


def finish(processes):
    """Reads both outputs at once: a process whose pipe is full blocks, and the other with it."""
    with ThreadPoolExecutor(len(processes)) as pool:
        return zip(*pool.map(runs.finish, processes), strict=True)


def newest(folder):
    return max(int(p.name) for p in (folder / "checkpoints").iterdir() if p.name.isdigit())


@pytest.mark.parametrize("size", [0, 5000, 600_000])
def test_values_of_any_size_are_gathered(monkeypatch, size):
    values, barrier, parts = ["short", "x" * size], threading.Barrier(2, timeout=60), {}

    def allgather(part):
        parts[threading.current_thread().name] = part
        barrier.wait()
        rows = np.stack([parts[name] for name in sorted(parts)])
        barrier.wait()
        return rows

    def gather(value):
        threading.current_thread().name = str(values.index(value))
        return hosts.gather(value)

    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", allgather)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(gather, values)) == [values, values]


@multihost
def test_the_leader_alone_talks_to_vllm(launch, tiny_folder, tmp_path):
    server = Mock(tiny_folder)
    own = "rollout.engine=vllm", f"vllm.urls={server.url}", "vllm.max_mismatch=9", "vllm.patience=1"
    processes = launch(tmp_path, *own, "stream.async_steps=1", "num_steps=999")
    try:
        runs.read_until(processes[0], "step 3/")
    finally:
        server.kill()
    statuses, outputs = finish(processes)
    assert statuses == (1, 1) and all("no vLLM server is left" in text for text in outputs), outputs
    assert newest(tmp_path) >= 3
    # Skips the requests of the start-up logprob check.
    seeds = [body["seed"] for _, body in server.served[4:]]
    assert len(set(seeds)) == len(seeds) >= 12
    initial = safetensors.numpy.load_file(tiny_folder / "model.safetensors")
    tiny.assert_trees_close(server.loaded[0], initial, 0)


@multihost
def test_they_lose_one_and_resume_on_two_and_on_one(launch, train, tmp_path):
    saved = 0
    for victim in (1, 0):
        processes = launch(tmp_path, "num_steps=999", reward="coin")
        output = runs.read_until(processes[0], f"step {saved + 4}/")
        assert "4 x cpu of 2 hosts" in output
        assert (f"resuming after step {saved}\n" in output) == (saved > 0)
        processes[victim].kill()
        statuses, outputs = finish(processes)
        assert statuses[1 - victim] != 0, outputs
        assert "step " not in outputs[1]  # Only process 0 reports.
        assert newest(tmp_path) >= saved + 2
        saved = newest(tmp_path)

    statuses, outputs = finish(
        launch(tmp_path, f"num_steps={saved + 1}", reward="coin", slurm=True)
    )
    assert statuses == (0, 0), outputs
    exported = outcome(tmp_path)[2]
    train(tmp_path, *SETTINGS, f"num_steps={saved + 1}", reward="coin")
    assert outcome(tmp_path)[2] == exported
    steps = train(tmp_path, *SETTINGS, f"num_steps={saved + 3}", reward="coin")
    assert [line["step"] for line in steps] == list(range(1, saved + 4))
    assert all(line["groups/trained"] == 4 and line["mismatch/mean_abs"] < 1e-4 for line in steps)
    assert len({line["groups/filtered"] for line in steps}) > 1
    ids = [trace["rollout_id"] for trace in outcome(tmp_path)[1]]
    assert ids == list(range(len(ids)))


@multihost
def test_a_signal_to_either_saves_and_the_run_ends_with_the_same_bits(launch, train, tmp_path):
    settings = (
        "num_steps=8",
        "lora.rank=64",
        "loss.kl_coef=0.01",
        *runs.MODES["in flight"],
        "optimizer.learning_rate=1e-4",
    )
    options = {"mesh": "1x2x2", "reward": "has_seven"}
    statuses, outputs = finish(launch(tmp_path / "whole", *settings, **options))
    assert statuses == (0, 0), outputs
    processes = launch(tmp_path / "stopped", *settings, **options)
    runs.read_until(processes[0], "step 4/")
    processes[1].send_signal(signal.SIGTERM)
    statuses, outputs = finish(processes)
    assert (statuses, "saved step" in outputs[0]) == ((143, 143), True), outputs

    # Without the shards that process 1 wrote, both must fall back to an earlier checkpoint. (Tiny
    # shards would be stored elsewhere.)
    shutil.rmtree(
        tmp_path / f"stopped/checkpoints/{newest(tmp_path / 'stopped')}/params/ocdbt.process_1"
    )
    statuses, outputs = finish(launch(tmp_path / "stopped", *settings, **options))
    assert (statuses, "FELL BACK" in outputs[0]) == ((0, 0), True), outputs
    assert not any("Traceback" in output for output in outputs), outputs
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")

    alone = train(tmp_path / "alone", *SETTINGS, *settings, "num_steps=2", **options)
    for name in ("loss", "grad_norm", "reward/mean", "packs"):
        expected = pytest.approx(alone[1][name], abs=1e-5)
        assert lines(tmp_path / "whole/metrics.jsonl")[1][name] == expected


@multihost
@pytest.mark.parametrize(
    ("setting", "message"),
    [("seed=1", "processes 0 and 1 differ in seed"), ("data.train=no.csv", "on process 1: ")],
)
def test_a_mistake_on_one_stops_both(launch, tmp_path, setting, message):
    statuses, outputs = finish(launch(tmp_path, second=(setting,)))
    assert statuses == (2, 2), outputs
    assert all(message in output and "Traceback" not in output for output in outputs)


@multihost
def test_other_weights_under_the_same_name_stop_both(launch, tiny_folder, tiny_model, tmp_path):
    for i, name in enumerate("ab"):
        export_model(
            tiny.perturbed(tiny_model[1], 0.1, i), tiny_folder, tmp_path / name / "m", "float32"
        )
    cwds = tmp_path / "a", tmp_path / "b"
    statuses, outputs = finish(launch(tmp_path / "run", "model.name=m", cwds=cwds))
    assert (statuses, "differ in their model*.safetensors" in outputs[0]) == ((2, 2), True), outputs


@multihost
def test_a_full_disk_on_one_stops_both(launch, tmp_path, monkeypatch):
    # The file size limit would truncate .pyc files too.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    processes = launch(tmp_path, "num_steps=999")
    runs.read_until(processes[0], "step 3/")
    processes[1].rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    statuses, outputs = finish(processes)
    assert 0 not in statuses
    assert "process 1 stops: it cannot write its part of a checkpoint" in outputs[1]
    assert 2 <= newest(tmp_path) <= 4


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = HostsConfig(f"127.0.0.1:{taken.getsockname()[1]}", count=2, index=0)
        with pytest.raises(InputError, match="already in use"), cluster.joined(**vars(config)):
            pass


@multihost
def test_checkpoints_need_a_shared_folder(launch, tmp_path):
    (other := tmp_path / "other").mkdir()
    statuses, outputs = finish(launch("run", cwds=(tmp_path, other)))
    assert statuses == (2, 2), outputs
    assert "set checkpoint.dir to one that all hosts share" in outputs[0]
    assert not list(other.iterdir())


@pytest.mark.parametrize(
    ("variables", "has_libtpu", "expected"),
    [
        ({"SLURM_NTASKS": "4"}, False, False),  # A batch script, without srun.
        ({"SLURM_STEP_NUM_TASKS": "2"}, False, True),
        ({}, False, False),
        ({}, True, True),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True, True),
    ],
)
def test_what_counts_as_a_cluster(monkeypatch, variables, has_libtpu, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(cluster, "find_spec", lambda _: has_libtpu)
    assert cluster._is_in_a_cluster() == expected


MINE = """
import jax, numpy as np

def noisy(rewards):  # Hosts would disagree on which groups to train, if each ran it.
    return (rewards + 1) * (np.random.random() < 0.7)

def plain(logprobs, advantages):
    return -advantages * logprobs

def callback(step, log_metric, stop):
    log_metric("process", jax.process_index())
    if step == 2:
        stop()
"""


@multihost
def test_a_branch_with_a_teacher_exports_its_best_step(launch, train, tiny_folder, files, tmp_path):
    train(tmp_path / "parent", "num_steps=2")
    settings = f"branch.workdir={tmp_path}/parent", "branch.optimizer", "num_steps=3"
    settings += f"teacher.name={tiny_folder}", "teacher.reward_weight=0", "eval.every=1"
    settings += "stream.active_sampling=false", f"data.eval={files}/eval.jsonl"
    settings += "best.metric=eval/teacher_kl", "best.goal=highest"
    statuses, outputs = finish(launch(tmp_path / "two", *settings))
    assert statuses == (0, 0), outputs
    alone = [line["eval/teacher_kl"] for line in train(tmp_path / "one", *settings)]
    both = [line["eval/teacher_kl"] for line in lines(tmp_path / "two/metrics.jsonl")]
    assert both == pytest.approx(alone, rel=1e-3)
    assert f"the model after step {np.argmax(alone)} is in" in outputs[0] and np.argmax(alone) < 3


@multihost
def test_a_users_functions_keep_the_hosts_in_step(launch, tmp_path):
    (path := tmp_path / "mine.py").write_text(MINE)
    settings = f"loss.advantages={path}:noisy", f"loss.kind={path}:plain", "optimizer.kind=muon"
    settings += f"callbacks={path}:callback", "loss.top_entropy_fraction=0.5", "num_steps=9"
    statuses, outputs = finish(launch(tmp_path / "run", *settings, mesh="1x2x2", reward="constant"))
    assert statuses == (0, 0), outputs
    steps = lines(tmp_path / "run/metrics.jsonl")
    assert [(line["callback/process"], line["groups/trained"]) for line in steps] == [(0, 4)] * 2
    assert steps[0]["tokens/selected_fraction"] == pytest.approx(0.5, abs=0.1)
