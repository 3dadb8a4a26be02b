import json
import re

import pytest

import jgrpo
from jgrpo import evaluate
from jgrpo.training import console
from jgrpo.workdir.folder import lock
from tests import runs


def results_of(folder, *flags):
    evaluate.main([f"--output={folder}", *flags])
    return json.loads((folder / "results.json").read_text()), runs.lines(folder / "responses.jsonl")


@pytest.fixture
def tiny_flags(tiny_folder, files):
    settings = f"model.name={tiny_folder}", f"data.eval={files}/eval.jsonl", "eval.max_new_tokens=8"
    return [f"--config.{setting}" for setting in (*settings, *runs.on_mesh("1x1x1"))]


def test_a_checkpoint_and_the_export_score_as_the_run_did(finished, files, tiny_flags, tmp_path):
    mesh = [flag for flag in tiny_flags if "mesh" in flag]
    last = runs.lines(finished / "metrics.jsonl")[-1]
    results, responses = results_of(tmp_path / "a", f"--workdir={finished}", *mesh)
    assert results["step"] == 20 and results["problems"] == 6
    for name in ("accuracy", "reward", "mean_length", "truncated"):
        assert results[name] == last[f"eval/{name}"]

    export = f"--config.model.name={finished}/export"
    reward = f"--config.reward.function={files}/rewards.py:sevens", "--config.model.dtype=float32"
    assert results_of(tmp_path / "b", *tiny_flags, export, *reward)[1] == responses
    untrained, _ = results_of(tmp_path / "c", *tiny_flags, *reward)
    assert untrained["reward"] == runs.lines(finished / "metrics.jsonl")[0]["eval/reward"]
    assert untrained["reward"] < results["reward"]


def test_sources_samples_and_pass_at_k(files, tiny_flags, tmp_path, capsys):
    results, responses = results_of(
        tmp_path,
        *tiny_flags,
        f"--config.data.eval={files}/eval.jsonl + {files}/train.jsonl",
        f"--config.reward.function={files}/rewards.py:has_seven",
        "--config.eval.samples=6",
        "--config.eval.temperature=1",
        "--config.rollout.temperature=0.5",
    )
    assert len(responses) == 16 * 6
    assert all(row["solved"] == ("7" in row["response"]) for row in responses)
    for name, own in [*results["sources"].items(), ("", results)]:
        rows = [row for row in responses if name in ("", row["source"])]
        solved = {row["origin"] for row in rows if row["solved"]}
        assert own["problems"] == len(rows) / 6
        assert own["accuracy"] == pytest.approx(sum(row["solved"] for row in rows) / len(rows))
        assert own["pass_at"]["1"] == pytest.approx(own["accuracy"])
        assert own["pass_at"]["6"] == pytest.approx(len(solved) / own["problems"])
        assert 0 < own["interval"][0] < own["accuracy"] < own["interval"][1] < 1
    printed = capsys.readouterr()
    row = next(line for line in printed.out.splitlines() if line.startswith("all "))
    assert f"{results['accuracy']:.1%}" in row and f"{results['pass_at']['4']:.1%}" in row
    assert "rollout.temperature has no effect, because nothing is trained; see eval." in printed.err


def test_rows_with_instructions_get_ifevals_figures(
    files, tiny_flags, tmp_path, capsys, monkeypatch
):
    kinds = ["punctuation:no_comma", "startend:quotation"]  # The model has no comma and no quote.
    rows = [
        {"prompt": row["prompt"], "instruction_id_list": kinds[:n], "kwargs": [{}] * n}
        for row, n in zip(runs.lines(files / "eval.jsonl"), [1, 2] * 3, strict=True)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    source = f"--config.data.eval={tmp_path}/rows.jsonl + {files}/eval.jsonl"
    results, responses = results_of(tmp_path, *tiny_flags, source)

    summary, said = results["instructions"], [bool(x["response"].strip()) for x in responses[:6]]
    assert any(said) and [x["instructions"][0]["strict"] for x in responses[:6]] == said
    assert summary["prompt"]["strict"]["accuracy"] == results["sources"]["rows"]["accuracy"]
    assert summary["instruction"]["strict"]["accuracy"] == sum(said) / 9
    assert [x["count"] for x in summary["kinds"].values()] == [6, 3]
    assert "instructions" not in results["sources"]["eval"] | responses[-1]
    printed = capsys.readouterr().out
    assert re.search(rf"by instruction +9 +{sum(said) / 9:.1%}", printed)
    assert "answered 12 of 12 problems" in printed


@pytest.mark.slow
def test_an_adapters_checkpoints_with_the_flags_of_its_run(train, flags, tmp_path):
    settings = "num_steps=2", "checkpoint.every=1", "eval.every=1", "lora.rank=2"
    settings += "lora.base_dtype=float32", "optimizer.learning_rate=0.1", "data.system_prompt=ab"
    (tmp_path / "ids.py").write_text(
        "def mean(completion_ids, **_): return [sum(x) / len(x) / 30 for x in completion_ids]"
    )
    settings += (f"reward.function={tmp_path}/ids.py:mean",)
    lines = train(tmp_path, *settings)
    assert len({line["eval/reward"] for line in lines}) == 3
    for step in (1, 2, 2):
        evaluate.main([*flags(tmp_path, *settings), f"--step={step}"])
    for name, line in [("eval-1", lines[1]), ("eval-2", lines[2]), ("eval-2-2", lines[2])]:
        results = json.loads((tmp_path / name / "results.json").read_text())
        assert (results["step"], results["reward"]) == (line["step"], line["eval/reward"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--workdir=RUN --step=3", "only of [18, 20]"),
        ("--workdir=RUN --step=last", "--step must be a whole number"),
        ("--workdir=RUN --config.model.name=other", "model.name is 'other', but"),
        ("--workdir=RUN --config.lora.rank=4", "lora.rank is 4, but"),
        ("--workdir=RUN --config.data.eval=", "data.eval is empty"),
        ("--workdir=RUN --config.eval.samples=4", "needs an eval.temperature"),
        ("--workdir=RUN --output=USED", "holds results already"),
        ("--workdir=RUN/export", "is not the workdir of a run"),
        ("--config.model.name=RUN", "give it as --workdir"),
        ("--config.model.name=RUN/checkpoints/20", "is a checkpoint; give its run's workdir"),
        ("--config=quickstart --step=3", "none is given"),
        ("--config.data.eval=x.jsonl", "set --config.model.name"),
    ],
)
def test_mistakes_are_named(finished, tmp_path, capsys, given, message):
    (tmp_path / "responses.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        evaluate.main(given.replace("RUN", str(finished)).replace("USED", str(tmp_path)).split())
    assert message in capsys.readouterr().err
    assert (tmp_path / "responses.jsonl").read_text() == "mine"


@pytest.mark.slow
def test_what_a_run_got_in_python_must_be_given_again(tiny_folder, files, tmp_path, capsys):
    rows = [{"prompt": "1+1="}]
    config = {"num_steps": 1, "rollout.max_new_tokens": 8, "mesh": {"data": 8}}
    jgrpo.fit(
        tiny_folder,
        rows,
        lambda prompts, **_: [0] * len(prompts),
        workdir=tmp_path,
        held_out=rows,
        config=config,
    )
    with pytest.raises(SystemExit, match="2"):
        evaluate.main([f"--workdir={tmp_path}"])
    assert "given data.eval and reward.function in Python" in capsys.readouterr().err


def test_a_checkpoint_has_its_own_settings_unless_a_file_gives_others(
    train, files, tiny_flags, tmp_path, capsys
):
    run, sampled = tmp_path / "run", ("num_steps=1", "eval.temperature=0.7", "eval.samples=2")
    train(run, *sampled)
    # The run is already at its last step, so this changes its settings but trains nothing.
    train(run, "num_steps=1", "eval.max_new_tokens=2", reward="constant")
    mesh = [flag for flag in tiny_flags if "mesh" in flag]
    results, _ = results_of(tmp_path / "a", f"--workdir={run}", *mesh)
    assert results["samples"] == 2 and results["config"]["reward"]["function"].endswith("sevens")

    values = {"data.eval": f"{files}/eval.jsonl", "eval.samples": 1, "eval.max_new_tokens": 8}
    (tmp_path / "greedy.py").write_text(f"def get_config(): return {values}")
    more = f"--config={tmp_path}/greedy.py", "--config.rollout.max_new_tokens=3"
    more += ("--config.data.max_prompt_tokens=14",)
    results, _ = results_of(tmp_path / "b", f"--workdir={run}", *mesh, *more)
    assert (results["samples"], results["problems"], results["dropped"]) == (1, 4, 2)
    printed = capsys.readouterr()
    assert "unlike in the run, eval.temperature is 0.0 and not 0.7" in printed.out
    assert "rollout.max_new_tokens has no effect" in printed.err


def test_the_servers_of_a_live_run_are_left_alone(finished, tmp_path, capsys):
    url, settings = "http://127.0.0.1:9", json.loads((finished / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"vllm": {"urls": [url]}}))
    (tmp_path / "checkpoints").symlink_to(finished / "checkpoints")
    given = f"--workdir={tmp_path} --config.rollout.engine=vllm --config.vllm.urls={url}/v1"
    with lock(tmp_path), pytest.raises(SystemExit, match="2"):
        evaluate.main(given.split())
    assert "whose weights this would replace" in capsys.readouterr().err
