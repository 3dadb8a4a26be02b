"""Whole runs of a tiny model, which learns to answer 7."""

import json
import logging
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from experiments.scripted import force_lengths
from jgrpo import export
from jgrpo.config.flags import parse_flags
from jgrpo.system import InputError
from jgrpo.training.kinds import grpo
from jgrpo.training.weights import pretrained
from jgrpo.workdir.records import MetricsLog
from tests import tiny
from tests.runs import lines, outcome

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
        assert 0 < line.get("packing/efficiency", 1) <= 1
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["18", "20"]
    assert json.loads((finished / "config.json").read_text())["eval"]["every"] == 8


@pytest.mark.parametrize("mesh", ["1x1x1", pytest.param("2x2x2", marks=pytest.mark.slow)])
def test_nothing_compiles_after_the_first_step(train, tmp_path, monkeypatch, caplog, mesh):
    write = MetricsLog.write

    def write_and_mark(self, step, metrics):
        write(self, step, metrics)
        logging.getLogger(__name__).warning("end of step %d.", step)

    monkeypatch.setattr(MetricsLog, "write", write_and_mark)
    jax.clear_caches()
    settings = "num_steps=11", "eval.every=3", "rollout.max_new_tokens=30", "rollout.slots=12"
    settings += ("checkpoint.every=1",)
    with jax.log_compiles():
        metrics = train(tmp_path, *settings, "optimizer.learning_rate=1e-3", reward="", mesh=mesh)
    first, later = caplog.text.split("end of step 1.")
    assert "Compiling" not in later.split("end of step 11.")[0]
    programs = re.findall(r"Compiling jit\((\w+)\)", first)
    counts = [
        programs.count(name) for name in ("prefill", "decode", "accumulate", "apply_gradient")
    ]
    assert counts == [2, 2, 1, 1]
    for name in ("tokens/generated", "groups/filtered", "packs"):
        assert len({line.get(name) for line in metrics[2:]}) >= (3 if mesh == "1x1x1" else 2)


def test_a_step_with_nothing_to_learn_changes_nothing(train, tiny_folder, tmp_path, caplog):
    line = train(tmp_path, "num_steps=1", "optimizer.weight_decay=0.1", reward="constant")[1]
    assert (line["groups/filtered_other"], line["loss"], line["grad_norm"]) == (4, 0, 0)
    assert "4 had equal rewards" in caplog.text
    assert "the export is the untrained model" in caplog.text
    assert outcome(tmp_path)[2] == (tiny_folder / "model.safetensors").read_bytes()


def test_a_run_in_which_no_response_gets_a_reward_fails(train, tmp_path, caplog):
    for _ in range(2):
        with pytest.raises(InputError, match="from step 1 on, or exported: no step had a resp"):
            train(tmp_path, "num_steps=1", reward="none")
    line = lines(tmp_path / "metrics.jsonl")[1]
    assert (line["groups/failed"], line["loss"], line["grad_norm"]) == (4, 0, 0)
    assert "4 got no reward" in caplog.text
    assert "6 responses got no reward, and count as wrong" in caplog.text
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("result", ["1 / 0", "[float('nan')] * 8"])
def test_a_short_run_in_which_every_reward_fails_fails(train, tmp_path, result):
    (tmp_path / "f.py").write_text(f"def f(**_): return {result}")
    settings = "num_steps=1", "data.eval=", f"reward.function={tmp_path}/f.py:f"
    with pytest.raises(InputError, match="scoring failed for 32 of the batch's 32 responses"):
        train(tmp_path / "run", *settings)
    assert not (tmp_path / "run/export").exists()


@pytest.mark.parametrize(("eps", "advantage"), [(1e-8, 2.568), (1e-4, 0.008721)])
def test_the_epsilon_decides_how_much_a_tiny_difference_counts(train, tmp_path, eps, advantage):
    (tmp_path / "f.py").write_text("def f(**_): return [1e-6] + [0] * 7")
    settings = "num_steps=1", "data.eval=", f"reward.function={tmp_path}/f.py:f"
    train(tmp_path / "run", *settings, f"loss.advantage_eps={eps}")
    assert outcome(tmp_path / "run")[1][0]["advantage"] == pytest.approx(advantage, rel=1e-3)


def test_a_huge_constant_reward_has_a_histogram(train, tmp_path):
    settings = "rollout.group_size=1", "stream.filter_equal_rewards=false", "data.eval="
    *_, line = train(tmp_path, *settings, "num_steps=1", reward="huge")
    assert line["reward/mean"] == pytest.approx(1e17)
    assert sum(line["hist/advantage"]["counts"]) == 4


@pytest.mark.parametrize("keeps", [False, True])
def test_what_a_function_sees_and_logs_reaches_the_records(train, tmp_path, keeps):
    settings = "num_steps=2", f"rollout.keep_special_tokens={keeps}"
    metrics = train(tmp_path, *settings, reward="telling")
    assert [line.get("logged/progress") for line in metrics] == [None, 0, 0.5]
    assert [line.get("eval/logged/progress") for line in metrics] == [0, None, 1]
    traces = outcome(tmp_path)[1]
    assert all(trace["extra"] == {"seen": [trace["response"], False]} for trace in traces)
    with_bos = [trace["response"] for trace in traces if tiny.BOS in trace["response_tokens"]]
    assert {"<s>" in text for text in with_bos} == {keeps}


def test_unscored_responses_are_left_out_of_baseline_and_loss(train, tmp_path):
    line = train(
        tmp_path, "num_steps=1", "loss.advantages=centered", "reward.max_score=6", reward="some"
    )[1]
    traces = outcome(tmp_path)[1]
    assert [trace["advantage"] for trace in traces[:8]] == [0, -3, -2, -1, 0, 1, 2, 3]
    scored = sum(len(trace["response_tokens"]) for trace in traces if trace["reward"] is not None)
    assert (line["reward/unscored"], line["reward/mean"], line["tokens/trained"]) == (4, 3, scored)


@pytest.mark.slow
def test_switches(train, tmp_path, monkeypatch, caplog):
    loads, load = [], pretrained.load_params
    monkeypatch.setattr(pretrained, "load_params", lambda *args: loads.append(1) or load(*args))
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
    assert len(loads) == 1  # Without a KL term, no reference model is loaded.


@pytest.mark.slow
def test_a_gym_task_with_its_own_scorer(train, tmp_path):
    task = "gym:chain_sum:max_terms=2,max_digits=1,size=8"
    settings = f"data.train={task}", f"data.eval={task}", "trainer.pack_length=128"
    metrics = train(tmp_path, *settings, reward="")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert 0 < max(trace["reward"] for trace in outcome(tmp_path)[1]) <= 1


def test_a_mixture_in_a_config_file_with_a_template_of_the_users(flags, files, tmp_path):
    (tmp_path / "config.py").write_text(MIXTURE.format(files=files))
    arguments = [a for a in flags(tmp_path / "run", reward="") if ".data." not in a]
    grpo.train(*parse_flags([f"--config={tmp_path}/config.py", *arguments]))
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


@pytest.mark.slow
def test_the_gsm8k_preset_trains_on_a_folder_of_raw_rows(tiny_folder, tmp_path):
    for split, numbers in [("train", range(8)), ("test", range(8, 10))]:
        rows = [{"question": f"{n}+0", "answer": f"<<{n}+0={n}>>\n#### {n}"} for n in numbers]
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = f"model.name={tiny_folder}", f"data.train={tmp_path}", f"data.eval={tmp_path}"
    arguments = [f"--config.{s}" for s in (*settings, "rollout.max_new_tokens=4", "num_epochs=4")]
    grpo.train(*parse_flags(["--config=gsm8k", f"--workdir={tmp_path}/run", *arguments]))
    metrics, traces, _ = outcome(tmp_path / "run")
    assert {trace["ground_truth"] for trace in traces} == set("01234567")
    assert max(line["grad_norm"] for line in metrics[1:]) > 0


@pytest.mark.slow
def test_reinforce_learns_from_groups_of_one(train, tmp_path):
    settings = "rollout.group_size=1", "stream.filter_equal_rewards=false", "num_steps=15"
    metrics = train(tmp_path, *settings, "rollout.prompts_per_step=32")
    assert metrics[1]["reward/mean"] < 0.2 < 0.8 < metrics[-1]["reward/mean"]
    for trace in outcome(tmp_path)[1]:
        assert trace["advantage"] == pytest.approx(trace["reward"])


@pytest.mark.parametrize("inflight", [False, True])
@pytest.mark.slow
def test_it_learns_from_stale_responses_too(train, tmp_path, inflight):
    settings = "stream.async_steps=2", f"stream.inflight_updates={inflight}", "rollout.slots=48"
    metrics = train(tmp_path, "num_steps=25", *settings)
    assert metrics[-1]["eval/accuracy"] == 1
    assert 0 < max(line["staleness/max"] for line in metrics[1:]) <= 2
    traces = outcome(tmp_path)[1]
    assert any(len(set(trace["weight_versions"])) > 1 for trace in traces) == inflight
    assert [trace["rollout_id"] for trace in traces] == list(range(25 * 32))


@pytest.mark.slow
def test_the_streams_switches(train, tmp_path):
    ahead = "num_steps=3", "stream.async_steps=2", "rollout.slots=48", "data.eval="
    corrected = train(tmp_path / "a", *ahead)[1]
    plain = train(tmp_path / "b", *ahead, "loss.importance_cap=0")[1]
    assert corrected["staleness/max"] == plain["staleness/max"] == 1
    assert corrected["loss"] != pytest.approx(plain["loss"], rel=1e-3)

    strict = "stream.max_staleness=0", "stream.mask_truncated_completions"
    metrics = train(tmp_path / "c", *ahead, *strict)
    assert (metrics[1]["staleness/max"], metrics[1]["groups/expired"] > 0) == (0, True)
    trained = [t for t in outcome(tmp_path / "c")[1] if t["outcome"] == "trained"]
    tokens = sum(len(t["response_tokens"]) for t in trained if t["finish_reason"] == "stop")
    assert sum(line["tokens/trained"] for line in metrics) == tokens > 0


def test_a_run_ends_well_once_every_prompt_is_solved(train, files, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jgrpo")
    oversampled = f"data.train={files}/train.jsonl:fraction=2"
    metrics = train(tmp_path, "num_steps=500", "stream.no_resampling_pass_rate=0.9", oversampled)
    assert "all 20 rows have been excluded" in caplog.text
    assert (metrics[-1]["step"] < 100, metrics[-1]["eval/accuracy"]) == (True, 1)
    assert sum(line.get("groups/excluded", 0) for line in metrics) == 10
    assert (tmp_path / "export").exists()


@pytest.mark.slow
def test_evaluation_has_its_own_settings_and_leaves_training_alone(train, tmp_path):
    shared = "num_steps=4", "stream.async_steps=1", "stream.inflight_updates", "rollout.slots=12"
    own = "eval.every=1", "eval.temperature=1", "eval.samples=8", "eval.max_new_tokens=3"
    train(tmp_path / "without", *shared, "data.eval=")
    plain = train(tmp_path / "plain", *shared, *own)
    shuffled = train(tmp_path / "shuffled", *shared, *own, "eval.shuffle")
    assert outcome(tmp_path / "without")[1:] == outcome(tmp_path / "shuffled")[1:]
    assert [line["eval/reward"] for line in plain] != [line["eval/reward"] for line in shuffled]
    assert all(0 < line["eval/reward"] < 1 and line["eval/mean_length"] <= 3 for line in plain)
    (greedy,) = train(tmp_path / "greedy", "num_steps=0")
    for cut in ("eval.top_k=1", "eval.top_p=1e-6"):
        (line,) = train(tmp_path / cut, "num_steps=0", "eval.temperature=1", cut)
        assert line["eval/mean_length"] == greedy["eval/mean_length"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.pack_length=16", "must be at least 22"),
        (
            "trainer.pack_length=500000 trainer.microbatch_size=4000 trainer.remat=false",
            "micro-batch of 2,000,000,000 tokens needs over 1,192.1 GiB",
        ),
        ("optimizer.warmup_steps=4", "exceeds the run's 3 steps"),
        ("eval.max_new_tokens=250", "exceed the model's context"),
        ("rollout.group_size=1", "for REINFORCE"),
        ("eval.samples=2", "needs an eval.temperature"),
        ("checkpoint.dir=s3://a", "a folder or start with gs://"),
        ("mesh.tensor=4", "does not divide"),
        ("lora.targets=q_proj,v_proj", "repeat the flag"),
        ("lora.adapter=/no/such/folder", "lora.adapter .* is not a folder"),
        ("export.format=adapter", "needs lora.rank"),
        ("hosts.coordinator=a:99999", "must be HOST:PORT"),
        ("hosts.coordinator=a:1", "needs hosts.count"),
        ("hosts.count=2", "need hosts.coordinator"),
        ("reward.function=rewards.py", "file.py:name"),
        ("model.name=/no/such/folder", "is not a folder"),
    ],
)
def test_mistakes_fail_before_the_weights_load(train, tmp_path, monkeypatch, setting, message):
    monkeypatch.delattr(pretrained, "load_params")
    with pytest.raises(InputError, match=message):
        train(tmp_path, *setting.split())


def test_sampling_that_cannot_fit_is_refused(train, files, tmp_path, monkeypatch):
    monkeypatch.delattr(pretrained, "load_params")
    settings = f"data.eval={files}/many.jsonl", "eval.temperature=1"
    with pytest.raises(InputError, match="is 600,000 responses at once"):
        train(tmp_path, *settings, "eval.samples=10000")
    model = tiny.write_config(tmp_path / "model", max_position_embeddings=2**20)
    settings += f"model.name={model}", "eval.max_new_tokens=1000000", "rollout.slots=6000"
    with pytest.raises(
        InputError, match="KV cache for responses of 1,000,000 tokens needs over 999"
    ):
        train(tmp_path, *settings, "eval.samples=100", "rollout.cache_gib=999")
    with pytest.raises(
        InputError, match=r"cache_gib \(0.1\) cannot hold .* set it to 0.239 or more"
    ):
        train(tmp_path, *settings, "eval.samples=100", "rollout.cache_gib=0.1")


@pytest.mark.parametrize("setting", ["rollout.group_size=1000000", "trainer.pack_length=100000000"])
def test_an_absurd_size_is_refused_within_a_cap_on_memory(flags, tmp_path, setting):
    command = ["sh", "-c", 'ulimit -v 1000000; exec "$@"', "-", sys.executable, "-m", "jgrpo.train"]
    result = subprocess.run([*command, *flags(tmp_path, setting)], capture_output=True, text=True)
    assert (result.returncode, "must be at most" in result.stderr) == (2, True)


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
        ([f"--workdir={finished}", f"--output={tmp_path}/last/config.json/x"], "cannot write"),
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


def test_the_benchmarks_can_force_the_responses_lengths(train, tmp_path):
    with force_lengths([1, 4]):
        (line,) = train(tmp_path, "num_steps=1", "data.eval=")
    assert line["response/mean_length"] == 2.5
