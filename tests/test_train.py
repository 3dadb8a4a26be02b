"""Whole runs of a tiny model, which learns to answer 7."""

import json
import logging
import re
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest

from jgrpo import export, runtime
from jgrpo.config.flags import parse_flags
from jgrpo.errors import InputError
from jgrpo.training import run, workdir
from jgrpo.training.records import MetricsLog
from tests import tiny

REWARDS = """
def sevens(completions, **_):
    return [text.count("7") / max(len(text), 1) for text in completions]

def constant(completions, **_):
    return [0.1] * len(completions)

def none(completions, **_):
    return [None] * len(completions)

def some(completions, **_):
    return [None, *range(len(completions) - 1)]
"""
MIXTURE = """
from jgrpo.config import preset

def get_config():
    config = preset()
    rows = [dict(prompt=prompt, answer="ab") for prompt in "bc"]
    config.data.train = ["{files}/train.jsonl:fraction=0.5", rows]
    config.data.eval = ["{files}/eval.jsonl", rows]
    config.data.chat_template = "{{{{ messages[0].content }}}}"
    return config
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, numbers in [("train", range(10)), ("eval", range(10, 16))]:
        rows = [{"prompt": f"{n}+{'1' * (n % 7)}=", "answer": "7"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


@pytest.fixture(scope="module")
def flags(tiny_folder, files):
    def make(folder, *more, reward="sevens"):
        settings = [
            f"model.name={tiny_folder}",
            "model.dtype=float32",
            f"data.train={files}/train.jsonl",
            f"data.eval={files}/eval.jsonl",
            f"reward.function={files}/rewards.py:{reward}" if reward else "reward.function=",
            "rollout.prompts_per_step=4",
            "rollout.max_new_tokens=8",
            "trainer.pack_length=64",
            "optimizer.learning_rate=1e-2",
            *more,
        ]
        return [f"--workdir={folder}", *(f"--config.{setting}" for setting in settings)]

    return make


@pytest.fixture(scope="module")
def train(flags):
    def go(folder, *more, mesh=None, **options):
        run.train(*parse_flags(flags(folder, *more, **options)), mesh)
        return lines(folder / "metrics.jsonl")

    return go


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, "num_steps=20", "eval.every=8", "checkpoint.every=6")
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def outcome(folder):
    """All that a run leaves which does not depend on the clock."""
    metrics = [
        {name: value for name, value in line.items() if not name.startswith("time/")}
        for line in lines(folder / "metrics.jsonl")
    ]
    traces = lines(folder / "traces/run_rollouts_000000.jsonl")
    return metrics, traces, (folder / "export/model.safetensors").read_bytes()


def test_it_learns_and_records(finished):
    metrics, traces, _ = outcome(finished)
    assert [line["step"] for line in metrics] == list(range(21))
    accuracy = {line["step"]: line["eval/accuracy"] for line in metrics if "eval/accuracy" in line}
    assert (list(accuracy), accuracy[0], accuracy[20]) == ([0, 8, 16, 20], 0, 1)
    assert metrics[1]["reward/mean"] < 0.2 < 0.8 < metrics[20]["reward/mean"]
    for line in lines(finished / "metrics.jsonl")[1:]:
        own = [trace for trace in traces if trace["step"] == line["step"]]
        assert [trace["sample_idx"] for trace in own] == list(range(32))
        assert line["tokens/generated"] == sum(len(trace["response_tokens"]) for trace in own)
        assert line["reward/mean"] == pytest.approx(np.mean([trace["reward"] for trace in own]))
        assert line["mismatch/mean_abs"] < 1e-4
        assert {"loss", "grad_norm", "time/step"} <= line.keys()
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["18", "20"]
    assert json.loads((finished / "config.json").read_text())["eval"]["every"] == 8


def test_a_resumed_run_ends_with_the_same_bits(train, tmp_path, monkeypatch):
    settings = "num_epochs=3", "checkpoint.every=2", "eval.every=3", "loss.kl_coef=0.1"
    settings += "trainer.minibatches=2", "optimizer.schedule=cosine", "loss.importance_cap=2"
    train(tmp_path / "whole", *settings)
    write = MetricsLog.write

    interruptions = [1, 5]  # Before the first checkpoint, and between two.

    def write_and_fail(self, step, metrics):
        write(self, step, metrics)
        if step in interruptions:
            interruptions.remove(step)
            raise KeyboardInterrupt

    monkeypatch.setattr(MetricsLog, "write", write_and_fail)
    while interruptions:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", *settings)
    metrics = train(tmp_path / "broken", *settings)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert metrics[-1]["kl"] > 0
    prompts = [trace["prompt"] for trace in outcome(tmp_path / "broken")[1]]
    assert {prompts.count(prompt) for prompt in prompts} == {3 * 8}


def test_a_finished_run_stays_or_goes_on_but_is_not_mixed_with_another(train, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for setting, message in [
        ("seed=1", "seed was 0 and is now 1"),
        ("data.system_prompt=abc", "prompts differ; data.system_prompt was"),
        ("num_steps=19", "step 20 is beyond"),
    ]:
        with pytest.raises(InputError, match=message):
            train(folder, "num_steps=20", setting)
    with workdir.claim(folder), pytest.raises(InputError, match="another run is using"):
        train(folder, "num_steps=21")
    train(folder, "num_steps=20")
    assert outcome(folder) == outcome(finished)
    assert [line["step"] for line in train(folder, "num_steps=22")] == list(range(23))

    shutil.rmtree(folder / "checkpoints/22/params")
    with pytest.raises(InputError, match=r"cannot read .*22; if it is damaged"):
        train(folder, "num_steps=22")


def test_nothing_compiles_after_the_first_step(train, tmp_path, monkeypatch, caplog):
    write = MetricsLog.write

    def write_and_mark(self, step, metrics):
        write(self, step, metrics)
        logging.getLogger(__name__).warning("end of step %d.", step)

    monkeypatch.setattr(MetricsLog, "write", write_and_mark)
    jax.clear_caches()
    settings = "num_steps=11", "eval.every=3", "rollout.max_new_tokens=30", "rollout.slots=12"
    with jax.log_compiles():
        metrics = train(tmp_path, *settings, "optimizer.learning_rate=1e-3", reward="")
    first, later = caplog.text.split("end of step 1.")
    assert "Compiling" not in later.split("end of step 11.")[0]
    programs = re.findall(r"Compiling jit\((\w+)\)", first)
    counts = [
        programs.count(name) for name in ("prefill", "decode", "accumulate", "apply_gradient")
    ]
    assert counts == [2, 2, 1, 1]
    for name in ("tokens/generated", "groups/filtered", "packs"):
        assert len({line.get(name) for line in metrics[2:]}) >= 3


def test_a_mesh_of_two_gives_the_result_of_one(train, tmp_path):
    one, two = (train(tmp_path / f"{n}", "num_steps=2", mesh=runtime.make_mesh(n)) for n in (1, 2))
    for name in ("loss", "grad_norm", "reward/mean"):
        assert two[2][name] == pytest.approx(one[2][name], abs=1e-4)


@pytest.mark.parametrize(
    ("reward", "cause"), [("constant", "rewards are equal"), ("none", "no response got a reward")]
)
def test_a_step_with_nothing_to_learn_changes_nothing(
    train, tiny_folder, tmp_path, caplog, reward, cause
):
    line = train(tmp_path, "num_steps=1", "optimizer.weight_decay=0.1", reward=reward)[1]
    assert (line["groups/filtered"], line["loss"], line["grad_norm"]) == (4, 0, 0)
    assert cause in caplog.text
    assert outcome(tmp_path)[2] == (tiny_folder / "model.safetensors").read_bytes()


def test_unscored_responses_are_left_out_of_baseline_and_loss(train, tmp_path):
    line = train(
        tmp_path, "num_steps=1", "loss.advantages=centered", "reward.max_score=6", reward="some"
    )[1]
    traces = outcome(tmp_path)[1]
    assert [trace["advantage"] for trace in traces[:8]] == [0, -3, -2, -1, 0, 1, 2, 3]
    scored = sum(len(trace["response_tokens"]) for trace in traces if trace["reward"] is not None)
    assert (line["reward/unscored"], line["reward/mean"], line["tokens/trained"]) == (4, 3, scored)


def test_switches(train, tmp_path, monkeypatch, caplog):
    loads, load = [], run.load_params
    monkeypatch.setattr(run, "load_params", lambda *args: loads.append(1) or load(*args))
    caplog.set_level(logging.INFO, "jgrpo")
    settings = "stream.filter_equal_rewards=false", "traces.enabled=false", "export.dtype=bfloat16"
    settings += "eval.max_new_tokens=1", "console.samples=3", "reward.max_score=0.1"
    settings += (
        "model.dtype=bfloat16",
        "trainer.microbatch_size=5",
        "trainer.remat",
        "checkpoint.every=0",
    )
    first, line = train(tmp_path, "num_steps=1", *settings, reward="constant")
    assert (line["groups/trained"], line["packs"], line["grad_norm"]) == (4, 5, 0)
    assert (first["eval/mean_length"], first["eval/accuracy"]) == (1, 1)
    assert not (tmp_path / "traces").exists()
    assert json.loads((tmp_path / "export/config.json").read_text())["dtype"] == "bfloat16"
    assert caplog.text.count("(reward 0.1)") == 2 * 3
    assert len(loads) == 1  # No reference, without a KL term.


def test_a_gym_task_with_its_own_scorer(train, tmp_path):
    task = "gym:chain_sum:max_terms=2,max_digits=1,size=8"
    settings = f"data.train={task}", f"data.eval={task}", "trainer.pack_length=128"
    metrics = train(tmp_path, *settings, reward="")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert 0 < max(trace["reward"] for trace in outcome(tmp_path)[1]) <= 1


def test_a_mixture_in_a_config_file_with_a_template_of_the_users(flags, files, tmp_path):
    (tmp_path / "config.py").write_text(MIXTURE.format(files=files))
    arguments = [a for a in flags(tmp_path / "run", reward="") if ".data." not in a]
    run.train(*parse_flags([f"--config={tmp_path}/config.py", *arguments]))
    first, *steps = lines(tmp_path / "run/metrics.jsonl")
    traces = outcome(tmp_path / "run")[1]
    for source, prompts in {"train": 5, "rows": 2}.items():
        name = f"source/{source}"
        assert sum(line.get(f"{name}/prompts", 0) for line in steps) == prompts
        for line in (line for line in steps if f"{name}/prompts" in line):
            own = [
                t["reward"] for t in traces if (t["source"], t["step"]) == (source, line["step"])
            ]
            assert line[f"{name}/reward/mean"] == pytest.approx(np.mean(own))
    assert (first["eval/source/eval/prompts"], first["eval/source/rows/prompts"]) == (6, 2)
    settings = json.loads((tmp_path / "run/config.json").read_text())
    assert settings["data"]["train"][1] == "<2 rows in Python>"
    export.main([f"--workdir={tmp_path}/run", f"--output={tmp_path}/again"])
    for folder in ("run/export", "again"):
        assert (
            tmp_path / folder / "chat_template.jinja"
        ).read_text() == "{{ messages[0].content }}"


def test_the_gsm8k_preset_trains_on_a_folder_of_raw_rows(tiny_folder, tmp_path):
    for split, numbers in [("train", range(8)), ("test", range(8, 10))]:
        rows = [{"question": f"{n}+0", "answer": f"<<{n}+0={n}>>\n#### {n}"} for n in numbers]
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = f"model.name={tiny_folder}", f"data.train={tmp_path}", f"data.eval={tmp_path}"
    arguments = [f"--config.{s}" for s in (*settings, "rollout.max_new_tokens=4", "num_epochs=4")]
    run.train(*parse_flags(["--config=gsm8k", f"--workdir={tmp_path}/run", *arguments]))
    metrics, traces, _ = outcome(tmp_path / "run")
    assert {trace["ground_truth"] for trace in traces} == set("01234567")
    assert max(line["grad_norm"] for line in metrics[1:]) > 0


def test_a_checkpoint_of_format_1_resumes(train, tmp_path):
    train(tmp_path / "whole", "num_steps=4")
    train(tmp_path / "old", "num_steps=3")
    path = tmp_path / "old/checkpoints/3/progress/metadata"
    old = {"format_version": 1, "stream": {"prompts": {"next_index": 12}, "drawn": 12}}
    path.write_text(json.dumps(json.loads(path.read_text()) | old))
    train(tmp_path / "old", "num_steps=4")
    assert outcome(tmp_path / "old")[1:] == outcome(tmp_path / "whole")[1:]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.pack_length=16", "must be at least 22"),
        ("optimizer.warmup_steps=4", "exceeds the run's 3 steps"),
        ("eval.max_new_tokens=250", "exceed the model's context"),
        ("reward.function=rewards.py", "file.py:name"),
        ("model.name=/no/such/folder", "is not a folder"),
    ],
)
def test_mistakes_fail_before_the_weights_load(train, tmp_path, monkeypatch, setting, message):
    monkeypatch.delattr(run, "load_params")
    with pytest.raises(InputError, match=message):
        train(tmp_path, setting)


def test_a_folder_that_is_not_a_run_is_left_alone(train, tiny_folder, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    for folder in (tmp_path, tiny_folder):
        with pytest.raises(InputError, match="is not a run's"):
            train(folder)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_the_export_command(train, tmp_path, capsys):
    finished = tmp_path / "run"
    train(finished, "num_steps=2", "checkpoint.every=1")
    export.main([f"--workdir={finished}", f"--output={tmp_path}/last"])
    assert (tmp_path / "last/model.safetensors").read_bytes() == outcome(finished)[2]
    export.main([f"--workdir={finished}", f"--output={tmp_path}/earlier", "--step=1"])
    assert (tmp_path / "earlier/model.safetensors").read_bytes() != outcome(finished)[2]
    assert (tmp_path / "earlier/chat_template.jinja").read_text() == tiny.TEMPLATE
    for arguments, message in [
        ([f"--workdir={finished}", f"--output={tmp_path}/last"], "is in use"),
        ([f"--workdir={finished}", "--step=3"], "only of [1, 2]"),
        ([f"--workdir={tmp_path}/absent"], "has no checkpoint"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            export.main(arguments)
        assert message in capsys.readouterr().err


def test_the_command_reports_a_mistake_without_a_traceback():
    command = [sys.executable, "-m", "jgrpo.train", "--config.sede=1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (
        2,
        "error: unknown key sede; did you mean seed?\n",
    )


def test_the_command_resumes_after_sigkill_and_leaves_no_process(flags, tmp_path):
    def command(name):
        settings = flags(tmp_path / name, "num_steps=12", "checkpoint.every=2")
        return [sys.executable, "-m", "jgrpo.train", *settings]

    subprocess.run(command("whole"), check=True, capture_output=True)
    with psutil.Popen(command("killed"), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 5/12"))
        children = process.children()
        process.kill()
    assert children
    deadline = time.monotonic() + 30
    while any(is_alive(child) for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    result = subprocess.run(command("killed"), check=True, capture_output=True, text=True)
    assert re.search(r"resuming after step \d.*step 12/12.*ETA", result.stdout, re.DOTALL)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
