import contextlib
import textwrap
import threading

import numpy as np
import pytest

from jgrpo.config.schema import make_config
from jgrpo.data.problem import Check, Problem
from jgrpo.engines.protocol import Response
from jgrpo.rollout.failures import FailureWatch
from jgrpo.rollout.scored import count_failures, term_metrics
from jgrpo.rollout.scoring import Scorer
from jgrpo.system import InputError
from tests.rewards.verifiers.test_code import gym_truth

PROBLEM = Problem("1+1", {"answer": "2"}, "row 1")


def responses(*texts):
    return [Response([5, i], [0.0, 0.0], "stop", text) for i, text in enumerate(texts)]


def score(scorer, problem, responses):
    return scorer.submit(problem, responses).result()


def test_a_function_is_called_as_in_trl_in_a_process_without_jax(scorer_of):
    scorer = scorer_of("""
        import signal, sys
        def f(prompts, completions, completion_ids, answer):
            signal.signal(signal.SIGALRM, print)  # Works only in a main thread.
            assert "jax" not in sys.modules
            assert completion_ids == [[5, 0], [5, 1]] and answer == ["2", "2"]
            assert prompts[0] is prompts[1]
            if prompts == ["1+1", "1+1"]:
                return [completions[0] == "2", None]
            return [len(c[0]["content"]) * (c[0]["role"] == "assistant") for c in completions]
    """)
    group = score(scorer, PROBLEM, responses("2", "3"))
    np.testing.assert_array_equal(group.rewards, [1, np.nan])
    assert count_failures([group]) == {"errors": 0, "timeouts": 0, "unscored": 1}
    chat = Problem([{"role": "user", "content": "1+1"}], PROBLEM.columns, "row 2")
    assert score(scorer, chat, responses("2", "two")).rewards == [1, 3]


def test_hangs_crashes_and_exceptions_are_counted_and_survived(scorer_of, caplog):
    source = """
        import os
        async def f(completions, **_):
            while completions == ["hang"]:
                pass
            if completions == ["crash"]:
                os._exit(1)
            return [1 / int(completions[0])]
    """
    scorer = scorer_of(source, timeout=2.0)
    groups = [score(scorer, PROBLEM, responses(text)) for text in ("hang", "crash", "0", "2")]
    assert count_failures(groups) == {"errors": 2, "timeouts": 1, "unscored": 3}
    assert groups[-1].rewards == [0.5]
    hang, crash, error, good = groups

    def batch(*groups):
        for group in groups:
            watch.see(group)
        watch.end_batch()

    watch = FailureWatch()
    for _ in range(5):
        batch(good, error, crash, good)
    assert "reward.py, line 8: ZeroDivisionError" in caplog.text
    with pytest.raises(InputError, match=r"(?s)2 of the batch's 3 .*Traceback.*1 / int\("):
        batch(error, good, hang)
    watch = FailureWatch()
    with pytest.raises(InputError, match=r"8 groups in a row: .*reward.timeout"):
        batch(*[hang] * 8, *[good] * 99)


def test_a_reward_can_end_its_own_children(scorer_of):
    scorer = scorer_of("""
        import multiprocessing, time
        def f(**_):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
            child.start(), child.join(0.2), child.terminate(), child.join()
            return [child.exitcode]
    """)
    assert score(scorer, PROBLEM, responses("a")).rewards == [-15]


def test_a_result_of_the_wrong_form_stops_the_run(scorer_of):
    scorer = scorer_of("""
        RESULTS = [1.0, [1.0], ["1", "0"], [float("inf"), 0], {0: 1, 1: 1}, None]
        def f(**_):
            return RESULTS.pop()
    """)
    for _ in range(6):
        with pytest.raises(InputError, match="a finite number or None for each of its 2"):
            score(scorer, PROBLEM, responses("a", "b"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(): pass", "has no function 'f'"),
        ("import absent_module", "line 1: ModuleNotFoundError"),
        ("import os; os._exit(1)", "died"),
        ("def f(completions, solution, **_): pass", "solution"),
        ("def f(completions): pass", "kwargs"),
    ],
)
def test_a_function_that_cannot_work_fails_at_once(scorer_of, source, message):
    with pytest.raises(InputError, match=message):
        scorer_of(source)


TWO_CATS = Problem(
    "a", {"answer": 2}, "", checks=(Check("gsm8k", 2), Check("exact_match", "2 cats"))
)
THOUGHT = "</think> <answer>{}</answer>".format


@pytest.mark.parametrize(
    ("settings", "rewards", "best"),
    [
        ({}, [2, 1, 0, 2], 2),
        (
            {"verifier_weight": 10, "format": "add", "format_weight": 0.5},
            [20.5, 10, 0.5, 20.5],
            20.5,
        ),
        ({"verifier_weight": 10, "format": "gate", "non_stop_penalty": -1}, [20, 0, 0, -1], 20),
    ],
)
def test_verifiers_format_and_penalty_compose(scorer_of, settings, rewards, best):
    said = responses(THOUGHT("2 cats"), "2", THOUGHT(3), THOUGHT("2 cats"))
    said[3] = said[3]._replace(finish_reason="length")
    group = score(scorer_of(verifiers=["gsm8k + exact_match"], **settings), TWO_CATS, said)
    assert (group.rewards, group.max_score) == (rewards, best)
    metrics = term_metrics([group])
    assert (metrics["verifier/gsm8k/correct"], metrics["verifier/exact_match/mean"]) == (0.75, 0.5)
    assert metrics.get("verifier/gsm8k/format") == (0.75 if settings else None)


def test_weighted_functions_from_a_notebook_skip_and_fail_apart(scorer_of):
    notebook = {"__name__": "__main__", "BONUS": {"a": 1, "b": None, "c": float("nan"), "d": None}}
    cell = """
        def bonus(completions, **_):
            return [BONUS[text] for text in completions]
        async def length(completions, **_):
            return [None if text == "d" else -1 for text in completions]
    """
    exec(textwrap.dedent(cell), notebook)
    functions = [(notebook["bonus"], {"weight": 3}), (notebook["length"], {"max_score": 0})]
    scorer = scorer_of(function=functions, workers=2)
    group = score(scorer, PROBLEM, responses(*"abcd"))
    np.testing.assert_array_equal(group.rewards, [2, -1, np.nan, np.nan])
    assert group.max_score == 3 and [failure.kind for failure in group.failures] == ["nan"]
    assert term_metrics([group]) == {"function/bonus/mean": 1, "function/length/mean": -1}
    assert score(scorer, PROBLEM, responses("b")).max_score == 0

    notebook["BONUS"] = threading.Lock()
    with pytest.raises(InputError, match="cannot load <bonus in Python>"):
        scorer_of(function=notebook["bonus"])


@pytest.mark.sandbox
def test_a_response_that_hangs_its_verifier_costs_only_its_own_reward(scorer_of):
    truth, scorer = (
        gym_truth("spiral_matrix"),
        scorer_of(verifiers=["math", "reasoning_gym_sandboxed"]),
    )
    for check, right, hanging in [
        (Check("math", "2"), "$2$", r"$\boxed{9^{9^{9^{9}}}}$"),
        (Check("reasoning_gym_sandboxed", truth), truth["entry"]["answer"], "sum(range(10**15))"),
    ]:
        group = score(scorer, Problem("a", {}, "", checks=(check,)), responses(hanging, right))
        np.testing.assert_array_equal(group.rewards, [np.nan, 1])
        assert count_failures([group]) == {"errors": 0, "timeouts": 1, "unscored": 1}


def test_a_verifier_does_not_see_the_stop_string():
    config = make_config({"rollout.stop": "\n\nQ:"})
    problem = Problem("Q: Capital?", {}, "row 1", checks=(Check("exact_match", "Paris"),))
    with contextlib.closing(
        Scorer(config.scoring, [], ["exact_match"], stop=config.rollout.stop)
    ) as scorer:
        assert score(scorer, problem, responses(" Paris\n\nQ:", " Rome\n\nQ:")).rewards == [1, 0]


def test_the_soft_length_penalty_acts_only_in_training(scorer_of):
    source = "def f(completions, **_): return [1, 1, 1, 1, None]"
    group = [Response([5] * n, [0.0] * n, "stop", "") for n in (2, 6, 7, 10, 10)]

    def scored(is_training):
        options = {"is_training": is_training, "max_new_tokens": 10}
        scorer = scorer_of(source, options=options, overlong_buffer=4, overlong_penalty=2.0)
        return score(scorer, PROBLEM, group)

    trained = scored(True)
    np.testing.assert_array_equal(trained.rewards, [1, 1, 0.5, -1, np.nan])
    assert trained.max_score == 1 and term_metrics([trained])["penalty/overlong/mean"] == -0.45
    np.testing.assert_array_equal(scored(False).rewards, [1, 1, 1, 1, np.nan])
