import contextlib
import multiprocessing
import textwrap

import numpy as np
import pytest

from jgrpo.config.schema import RewardConfig
from jgrpo.data.problem import Check, Problem
from jgrpo.errors import InputError
from jgrpo.rollout.engine import Response
from jgrpo.rollout.scoring import Scorer, count_failures

PROBLEM = Problem("1+1", {"answer": "2"}, "row 1")


def responses(*texts):
    return [Response([5, i], [0.0, 0.0], "stop", text) for i, text in enumerate(texts)]


@pytest.fixture
def scorer_of(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(source, **settings):
            (tmp_path / "reward.py").write_text(textwrap.dedent(source))
            config = RewardConfig(function=f"{tmp_path}/reward.py:f", **settings)
            return stack.enter_context(contextlib.closing(Scorer(config, ["answer"], [])))

        yield make
    assert not multiprocessing.active_children()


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
    group = scorer.score(PROBLEM, responses("2", "3"))
    np.testing.assert_array_equal(group.rewards, [1, np.nan])
    assert count_failures([group]) == {"errors": 0, "timeouts": 0, "unscored": 1}
    chat = Problem([{"role": "user", "content": "1+1"}], PROBLEM.columns, "row 2")
    assert scorer.score(chat, responses("2", "two")).rewards == [1, 3]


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
    groups = [scorer.score(PROBLEM, responses(text)) for text in ("hang", "crash", "0", "2")]
    assert count_failures(groups) == {"errors": 2, "timeouts": 1, "unscored": 3}
    assert groups[-1].rewards == [0.5]
    assert "reward.py, line 8: ZeroDivisionError" in caplog.text
    for _ in range(7):
        scorer.score(PROBLEM, responses("0"))
    with pytest.raises(InputError, match=r"8 groups in a row: .*ZeroDivisionError"):
        scorer.score(PROBLEM, responses("0"))


def test_a_reward_can_end_its_own_children(scorer_of):
    scorer = scorer_of("""
        import multiprocessing, time
        def f(**_):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
            child.start(), child.join(0.2), child.terminate(), child.join()
            return [child.exitcode]
    """)
    assert scorer.score(PROBLEM, responses("a")).rewards == [-15]


def test_a_result_of_the_wrong_form_stops_the_run(scorer_of):
    scorer = scorer_of("""
        RESULTS = [1.0, [1.0], ["1", "0"], [float("inf"), 0], {0: 1, 1: 1}, None]
        def f(**_):
            return RESULTS.pop()
    """)
    for _ in range(6):
        with pytest.raises(InputError, match="a finite number or None for each of its 2"):
            scorer.score(PROBLEM, responses("a", "b"))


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


def test_the_scores_of_a_rows_verifiers_add_up():
    problem = Problem("a", {}, "", checks=(Check("gsm8k", 2), Check("exact_match", "2 cats")))
    with contextlib.closing(Scorer(RewardConfig(), [], ["gsm8k + exact_match"])) as scorer:
        group = scorer.submit(problem, responses("2 cats", "2", "3")).result()
    assert (group.rewards, group.max_score, group.solve_rate) == ([2, 1, 0], 2, 0.5)
