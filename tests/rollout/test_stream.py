"""The stream, against an engine that reorders, aborts and fails."""

import collections
import json
import math
import random
import statistics
from concurrent.futures import Future

import pytest

from jgrpo.config.sections.rollout import StreamConfig
from jgrpo.data import PromptIterator
from jgrpo.data.problem import Problem
from jgrpo.engines.protocol import Response, Result
from jgrpo.rollout.buffer import Status
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.filtering import Filter
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.rollout.stream import Stream
from jgrpo.system import InputError, RunError
from tests.algorithms.test_advantages import estimator_of


class Problems(list):
    @property
    def ladders(self):
        return {}

    def copies(self, index):
        return [index]


class Chaos:
    """A fake sampler that reorders, aborts and fails requests, and whose weights may lag.

    The token at position `t` of a response is `t`, so a gap or a repeat shows.
    """

    def __init__(self, seed=0, *, aborts=0.0, failures=0.0, lags=0.0, is_remote=False):
        self.rng, self.version = random.Random(seed), 0
        self.aborts, self.failures, self.lags, self.is_remote = aborts, failures, lags, is_remote
        self.running, self.submitted = {}, []

    def submit(self, request):
        assert request.id not in self.running
        assert not all(response.is_finished for response in request.responses)
        self.running[request.id] = request
        self.submitted.append(request.id)

    def step(self):
        assert self.running, "the stream waits for nothing"
        chosen = self.rng.sample(list(self.running), self.rng.randint(0, min(3, len(self.running))))
        return [self.end(i, self.rng.random() < self.aborts) for i in chosen]

    def pause(self, *, finish):
        return [] if self.is_remote else [self.end(i, not finish) for i in list(self.running)]

    def end(self, request_id, abort):
        request = self.running.pop(request_id)
        if self.rng.random() < self.failures:
            return Result(request_id, [], "it broke")
        version = max(0, self.version - (self.rng.random() < self.lags))
        return Result(
            request_id, [self.extend(r, i, abort, version) for i, r in enumerate(request.responses)]
        )

    def extend(self, response, index, abort, version):
        if response.is_finished:
            return response
        length = self.rng.randint(len(response.tokens), 2 + index) if abort else 2 + index
        new = range(len(response.tokens), length)
        reason = "abort" if length < 2 + index else "length" if index == 2 else "stop"
        tokens, versions = [*response.tokens, *new], [*response.versions, *[version] * len(new)]
        return Response(tokens, [0.0] * length, reason, "", versions)


class Rewards:
    """A fake scorer, which returns a problem's `answer` as the rewards of its group."""

    def __init__(self):
        self.scored = []

    def get_state(self):
        return {}

    def set_state(self, state):
        pass

    def submit(self, problem, responses):
        self.scored.append(problem)
        (future := Future()).set_result(ScoredGroup(problem, responses, problem.answer))
        return future


ZERO, SOLVED, OTHER, MIXED, UNSCORED = [0] * 3, [1] * 3, [0.1] * 3, [1, 1, 0], [math.nan] * 3


def make(answers, engine, *, size=4, epochs=1, advantages="centered", **settings):
    problems = Problems(
        Problem("", {}, "", "ab"[i % 2], a, tokens=(1,)) for i, a in enumerate(answers)
    )
    config = StreamConfig(**settings)
    staleness = config.async_steps if config.max_staleness is None else config.max_staleness
    collector = Collector(
        engine, Rewards(), max_staleness=staleness, inflight_updates=config.inflight_updates
    )
    prompts = PromptIterator(problems, epochs=epochs, group_size=3)
    group_filter = Filter(
        estimator_of(advantages), config.filter_equal_rewards, config.mask_truncated_completions
    )
    return Stream(problems, prompts, collector, group_filter, config, prompts_per_step=size)


def run(stream, engine):
    steps = []
    while not stream.is_exhausted:
        engine.version = len(steps)
        steps.append(stream.next_batch(len(steps)))
    return steps


@pytest.mark.parametrize("seed", range(100))
def test_every_drawn_prompt_ends_exactly_once_across_restarts(seed):
    rng = random.Random(seed)
    answers = rng.choices([ZERO, SOLVED, OTHER, MIXED, UNSCORED], [1, 1, 1, 6, 1], k=30)
    size, ahead = rng.randint(1, 5), rng.randint(0, 3)
    settings = {
        "async_steps": ahead,
        "max_staleness": rng.randint(0, ahead),
        "inflight_updates": rng.random() < 0.5,
        "active_sampling": rng.random() < 0.5,
        "no_resampling_pass_rate": rng.choice([None, 0.9]),
    }

    def start():
        faults = {"aborts": 0.4, "failures": 0.05, "lags": 0.1, "is_remote": rng.random() < 0.5}
        engine = Chaos(rng.random(), **faults)
        return engine, make(answers, engine, size=size, epochs=3, **settings)

    engine, stream = start()
    steps, saved, restarts = [], (0, json.dumps(stream.get_state())), 0
    while not stream.is_exhausted:
        engine.version = len(steps)
        steps.append(stream.next_batch(len(steps)))
        assert len(stream.get_state()["buffer"]) <= ahead * size  # Back-pressure bounds the buffer.
        if rng.random() < 0.5:
            saved = len(steps), json.dumps(stream.get_state())
        if rng.random() < 0.2 or not restarts:  # A crash loses the steps since the save.
            engine, stream = start()
            stream.set_state(json.loads(saved[1]))
            steps, restarts = steps[: saved[0]], restarts + 1

    verdicts = [verdict for step in steps for verdict in step.verdicts]
    assert [verdict.draw.group_id for verdict in verdicts] == list(range(stream.prompts.drawn))
    visits = collections.defaultdict(list)
    for verdict in verdicts:
        visits[verdict.draw.row_index].append(verdict.draw.epoch)
    for row, answer in enumerate(answers):
        may_leave = answer is SOLVED and settings["no_resampling_pass_rate"]
        assert visits[row] == [0, 1, 2][: len(visits[row]) if may_leave else 3]

    for version, (own, metrics) in enumerate(steps):
        counts = [metrics[f"groups/{name}"] for name in ("trained", "filtered", "failed")]
        assert (sum(counts), counts[0]) == (len(own), sum(bool(v.samples) for v in own))
        if version < len(steps) - 1:
            assert (counts[0] if settings["active_sampling"] else len(own)) == size
        for verdict in (v for v in own if v.scored.responses[0].is_finished):
            assert (verdict.outcome == "trained") == (answers[verdict.draw.row_index] is MIXED)
            for index, response in enumerate(verdict.scored.responses):
                assert list(response.tokens) == list(range(2 + index))
                assert version - min(response.versions) <= settings["max_staleness"]
                assert settings["inflight_updates"] or len(set(response.versions)) == 1
        assert metrics["staleness/max"] <= settings["max_staleness"]


def test_filtered_groups_are_counted_by_reason_and_measured_all_the_same():
    answers = [ZERO, ZERO, SOLVED, OTHER, MIXED, UNSCORED]
    ((_, metrics),) = run(make(answers, engine := Chaos(), size=6), engine)
    reasons = "filtered_zero", "filtered_solved", "filtered_other", "filtered", "failed", "trained"
    assert [metrics[f"groups/{reason}"] for reason in reasons] == [2, 1, 1, 4, 1, 1]
    assert [metrics[f"source/{name}/groups/filtered"] for name in "ab"] == [2, 2]
    expected = {
        "reward/mean": 5.3 / 15,
        "reward/solved": 5 / 15,
        "reward/solve_rate": (1 + 0.1 + 2 / 3) / 5,
        "batch/reward": 2 / 3,
        "batch/fill": 1 / 6,
        "advantage/min": -2 / 3,
        "advantage/max": 1 / 3,
        "response/mean_length_solved": 14 / 5,
        "response/truncated": 1 / 3,
        "tokens/generated": 54,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["hist/solve_rate"]["counts"] == [2, 1, 0, 0, 0, 0, 1, 0, 0, 1]
    (step,) = run(make(answers, engine, size=6, filter_equal_rewards=False), engine)
    assert len(step.groups) == 5


def test_a_masked_response_stays_in_the_baseline(caplog):
    settings = {"size": 1, "mask_truncated_completions": True}
    (step,) = run(make([MIXED], engine := Chaos(), **settings), engine)
    assert [sample.advantage for sample in step.groups[0].samples] == pytest.approx([1 / 3] * 2)
    (step,) = run(
        make([[math.nan, math.nan, 1]], engine, filter_equal_rewards=False, **settings), engine
    )
    assert (step.groups, step.metrics["groups/filtered_truncated"]) == ([], 1)
    assert "nothing to train on: of 1 groups, 1 were truncated; raise rollout.max" in caplog.text


def test_active_sampling_gives_up_with_the_cause(caplog):
    settings = {"active_sampling": True, "max_refills": 2, "epochs": None}
    with pytest.raises(
        InputError, match="0 of 4 groups for step 1: of 12 groups, 12 all scored 0;"
    ):
        make([ZERO], Chaos(), **settings).next_batch(0)
    assert len(make([MIXED] + [SOLVED] * 11, Chaos(), **settings).next_batch(0).groups) == 1
    assert "found 1 of 4 groups for step 1: of 12 groups, 11 were all solved; try" in caplog.text


def test_solved_prompts_leave_the_later_epochs():
    stream = make(
        [SOLVED, MIXED, ZERO], engine := Chaos(), size=1, epochs=2, no_resampling_pass_rate=2 / 3
    )
    steps = run(stream, engine)
    assert [step.verdicts[0].draw.row_index for step in steps[3:]] == [2]
    assert sum(step.metrics["groups/excluded"] for step in steps) == 2


def test_retries_go_before_new_prompts_and_scoring_does_not_wait_for_the_step():
    engine = Chaos(seed=1)
    stream = make([MIXED] * 40, engine, async_steps=2, max_staleness=0, inflight_updates=True)
    stream.next_batch(0)
    buffer, scorer = stream._buffer, stream._collector.scorer
    assert len(scorer.scored) == 4 + len(buffer.select(Status.COMPLETED)) > 4
    assert {entry.task for entry in buffer.select(task="a")} == {"a"}
    engine.submitted, engine.version = [], 1
    metrics = stream.next_batch(1).metrics
    assert (engine.submitted, metrics["groups/expired"]) == (list(range(4, 16)), 8)


@pytest.mark.parametrize(
    ("faults", "cause"), [({"failures": 1}, "it broke"), ({"lags": 1}, "no token from weights")]
)
def test_an_engine_that_never_delivers_ends_the_run(faults, cause):
    with pytest.raises(RunError, match=f"8 groups in a row: .*{cause}"):
        make([MIXED] * 9, Chaos(**faults), size=9).next_batch(5)


def test_refills_share_the_statistics_of_the_whole_batch():
    answers = [ZERO, SOLVED, OTHER, MIXED, MIXED, [5, 0, 0]]
    stream = make(answers, Chaos(), size=3, advantages="batch", active_sampling=True)
    verdicts = stream.next_batch(0).verdicts
    assert len(verdicts) > 3
    deviation = statistics.pstdev(r for verdict in verdicts for r in verdict.scored.rewards)
    for _, (_, _, rewards, *_), advantages, _, samples in verdicts:
        expected = [(r - statistics.fmean(rewards)) / deviation for r in rewards]
        assert advantages == pytest.approx(expected, abs=1e-6)
        assert [sample.advantage for sample in samples] in ([], advantages)


@pytest.mark.parametrize(
    ("advantages", "rewards", "outcome"),
    [
        (lambda rewards, lengths: -lengths, SOLVED, "trained"),
        (lambda rewards: 0 * rewards, MIXED, "trained"),
        (lambda rewards: rewards - rewards.mean(), OTHER, "other"),
    ],
)
def test_a_group_is_filtered_if_rewards_are_equal_and_advantages_zero(advantages, rewards, outcome):
    (verdict,) = make([rewards], Chaos(), advantages=advantages).next_batch(0).verdicts
    assert verdict.outcome == outcome


def test_many_refills_estimate_each_group_at_most_twice():
    calls = []

    def counted(rewards):
        calls.append(rewards)
        return rewards - rewards.mean()

    stream = make(
        [ZERO] * 8 + [MIXED] * 2, Chaos(), size=2, advantages=counted, active_sampling=True
    )
    verdicts = stream.next_batch(0).verdicts
    assert len(verdicts) > 6 and len(calls) <= 2 * len(verdicts)
