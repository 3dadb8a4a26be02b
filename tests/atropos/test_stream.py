"""Whole runs on batches from a mock of the Atropos API."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jgrpo.atropos import client
from jgrpo.learner.update import Updater
from jgrpo.system import InputError, RunError
from tests import runs, tiny
from tests.atropos.api import Api, group
from tests.service import free_port


def batch(number):
    return [group((1, 4 + number), [(7, 8 + number, 0), (9, 0)]), group()]


@pytest.mark.parametrize("layout", ["full", "generated", "absent"])
def test_loss_and_gradient_are_those_of_one_sequence_at_a_time(run, tiny_model, layout):
    model, params = tiny_model
    groups = [
        group((1, 5, 6, 7), [(7, -4, -4, 8, -9), (-5, 9, 0), (10,)], [2, 0, 1]),
        group((1, 9), [(11, 12), (13, 0)], [0, 0], advantages=[[0.5, -2], [1, 0]]),
        group((), [(-3, 4, 5), (-6, 7)], [1, 0]),
        group((1,), [(4, 4)], [0.3]),
    ]
    temperatures = [[0.5, 1.3, 1.3], [0.7] * 2, [0.9] * 2, [0.9]]
    groups[0] |= {"overrides": [{"temperature": 0.5}, {}, {}]}
    groups[0] |= {"generation_params": {"temperature": 1.3}}
    groups[1] |= {"group_overrides": {"temperature": 0.7}}
    root = 1.5**0.5
    advantages = np.array([root, root, -root, -root, 0, 0.5, -2, 1, 0, 1, 1, -1, 0.3, 0.3])
    drift = np.random.default_rng(0).normal(0, 0.3, len(advantages)) * (layout != "absent")

    logits = jax.jit(tiny.logits, static_argnums=0)

    def logprobs(params):
        picked = []
        for own, heats in zip(groups, temperatures, strict=True):
            for tokens, mask, heat in zip(own["tokens"], own["masks"], heats, strict=True):
                table = jax.nn.log_softmax(logits(model, params, np.resize(tokens, 9)) / heat)
                picked += [table[t - 1, token] for t, token in enumerate(mask) if token != -100]
        return jnp.stack(picked)

    def loss(params):
        ratio = jnp.exp(logprobs(params) - old)
        return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.28) * advantages).mean()

    old = np.array(logprobs(params)) - drift
    values = iter(old.tolist())
    for own in groups if layout != "absent" else ():
        own["inference_logprobs"] = [
            [1.0 if t == -100 else next(values) for t in mask if t != -100 or layout == "full"]
            for mask in own["masks"]
        ]
    with Api(groups) as api:
        (line,) = run(api, "loss.kind=dapo", "rollout.temperature=0.9")
    expected, gradient = jax.value_and_grad(loss)(params)
    computed = np.delete(drift, 4)  # The third response has one token, and no advantage.
    assert (line["loss"], line["grad_norm"], line["mismatch/mean_abs"]) == pytest.approx(
        (float(expected), float(optax.tree.norm(gradient)), np.abs(computed).mean()),
        rel=1e-4,
        abs=1e-5,
    )
    assert line["tokens/trained"] == len(advantages)
    assert line["tokens/without_logprob"] == len(advantages) * (layout == "absent")
    assert line["packing/efficiency"] * 64 == 1 + (3 + 3 + 2) + (1 + 1 + 1) + (2 + 1) + 1


def test_bad_groups_are_counted_and_the_rest_trains(run, caplog, tmp_path):
    bad = [group(images=["x"]), group([99]), group([1] * 70), group(scores=[1]), group([98]), 7]
    bad += [group(responses=[(-7,), (-8,)])]
    good = [group(env_id=3), group(responses=[(7,)] * 3, scores=[1] * 3)]
    with Api(bad + good) as api:
        (line,) = run(api)
    counts = {name.removeprefix("groups/"): n for name, n in line.items() if "groups/" in name}
    assert {name: n for name, n in counts.items() if n and "/" not in name} == {
        "trained": 1,
        "filtered": 1,
        "filtered_solved": 1,
        "rejected": 7,
        "rejected_vocabulary": 2,
        **{f"rejected_{n}": 1 for n in ("images", "too_long", "lengths", "malformed", "masks")},
    }
    assert "rejected group 1 of batch 1: token 99 is outside the vocabulary" in caplog.text
    traces = runs.lines(tmp_path / "traces/run_rollouts_000000.jsonl")
    assert [(t["sample_idx"], t["source"]) for t in traces] == list(
        enumerate(["env3"] * 2 + ["env"] * 3)
    )
    assert (traces[0]["prompt_tokens"], traces[0]["response_tokens"]) == ([1, 5, 6], [7, 8, 0])


def test_gspo_keeps_each_tokens_own_advantage(run, tmp_path):
    def norm(kind):
        with Api([group(responses=[(7, 8), (9, 0)], advantages=[[1, -1], [2, -2]])]) as api:
            return run(api, f"loss.kind={kind}", folder=tmp_path / kind)[0]["grad_norm"]

    assert norm("gspo") == pytest.approx(norm("grpo"), rel=1e-5)


def test_the_longest_sequence_fits_even_without_a_common_start(run):
    groups = [group((), [[4] * length, [5, 6]]) for length in (64, 65)]
    with Api(groups) as api:
        (line,) = run(api)
    assert (line["groups/trained"], line["groups/rejected_too_long"]) == (1, 1)


def test_a_run_stops_when_every_group_is_rejected_and_can_go_on(run):
    with Api([group([99])] * 8, batch(0)) as api:
        with pytest.raises(InputError, match="last 8 groups were all rejected"):
            run(api, "num_steps=2")
        assert [line["groups/trained"] for line in run(api, "num_steps=2")] == [0, 2]


def test_a_restart_trains_on_the_batches_that_were_fetched(run, tmp_path, monkeypatch):
    settings = "num_steps=7", "checkpoint.every=2", "checkpoint.keep=1"
    with Api(*map(batch, range(7))) as api:
        run(api, *settings, folder=tmp_path / "whole")
    assert sorted(p.name for p in (tmp_path / "whole/atropos").iterdir()) == ["batch_000007.json"]

    update, calls = Updater.update, iter(range(99))

    def crash_in_step_4(*arguments):
        assert next(calls) != 3, "a crash"
        return update(*arguments)

    monkeypatch.setattr(Updater, "update", crash_in_step_4)
    with Api(*map(batch, range(7))) as api:
        with pytest.raises(AssertionError, match="a crash"):
            run(api, *settings, folder=tmp_path / "cut")
        assert len(api.batches) == 3
        run(api, *settings, folder=tmp_path / "cut")
    assert runs.outcome(tmp_path / "cut") == runs.outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("empty", "no environment has sent it a group"),
        ("stuck", "it has 5 groups, of which no choice makes exactly 32 sequences"),
        ("broken", "gave HTTP 500"),
        ("silent", "it did not answer /batch"),
        ("down", "/register failed: Cannot connect"),
    ],
)
def test_a_server_without_batches_ends_the_run_with_a_checkpoint(
    run, tmp_path, monkeypatch, fault, cause
):
    monkeypatch.setattr(client, "_SHORTEST_REQUEST", 0.5)
    over = threading.Event()

    def hook(path):
        if api.batches:
            return None
        if fault == "down":
            api.__exit__()
        if fault == "silent":
            over.wait(30)
        return (500, b"") if fault in ("broken", "down") else None

    with Api(batch(0), hook=hook) as api:
        api.queue_size = 5 * (fault == "stuck")
        with pytest.raises(RunError, match=f"within atropos.timeout \\(1 s\\): .*{cause}"):
            run(api, "num_steps=3", "atropos.timeout=1")
        over.set()
    assert (tmp_path / "checkpoints/1").is_dir()


def test_an_api_that_restarts_is_registered_with_again(run):
    def hook(path):
        if path == "/batch" and len(api.batches) == 1 and not api.registered["starting_step"]:
            api.registered = None

    with Api(batch(0), batch(1), hook=hook) as api:
        assert len(run(api, "num_steps=2")) == 2
    assert (api.registered["starting_step"], api.registered["batch_size"]) == (1, 32)


def test_a_registration_that_did_not_take_is_noticed(run):
    with Api(batch(0)) as api:
        api.registered = {"batch_size": 6, "max_token_len": 33}
        with pytest.raises(InputError, match=r"did not take a batch_size of 32 .* it keeps 6"):
            run(api)
        assert api.batches
        api.url += "/v1"
        with pytest.raises(InputError, match="is no Atropos API: /register gave HTTP 404"):
            run(api)


def test_it_evaluates_on_data_of_its_own(run, files):
    with Api(batch(0)) as api:
        lines = run(
            api, f"data.eval={files}/eval.jsonl", "atropos.serve", f"atropos.port={free_port()}"
        )
    assert [line["step"] for line in lines if "eval/accuracy" in line] == [0, 1]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train=x.jsonl", "data.train and atropos.url are both set"),
        ("rubrics.evolve", "Atropos scores its own groups"),
        ("atropos.url=localhost:8000", "atropos.url must be http"),
    ],
)
def test_mistakes(run, setting, message):
    with Api() as api, pytest.raises(InputError, match=message):
        run(api, setting)


def test_settings_that_the_environments_decide_are_not_ignored_in_silence(run, caplog):
    with Api(batch(0)) as api:
        run(api, "stream.active_sampling", "reward.format=add", "atropos.port=1")
    for key in "stream.active_sampling", "reward.format", "atropos.port":
        assert f"{key} has no effect" in caplog.text


def test_a_users_estimator_sees_the_whole_batch(run, tmp_path):
    (tmp_path / "mine.py").write_text("def f(rewards, batch_mean): return rewards - batch_mean")
    with Api([group(scores=[1, 0]), group(scores=[3, 4])]) as api:
        run(api, f"loss.advantages={tmp_path}/mine.py:f", folder=tmp_path / "run")
    traces = runs.lines(tmp_path / "run/traces/run_rollouts_000000.jsonl")
    assert [trace["advantage"] for trace in traces] == [-1, -2, 1, 2]
