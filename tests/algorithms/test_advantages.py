import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.algorithms import advantages as built_ins
from jgrpo.algorithms.estimator import Estimator, Scores
from jgrpo.algorithms.methods import ADVANTAGES
from jgrpo.config.sections.update import LossConfig
from jgrpo.system import InputError

NAN = math.nan
BUILT_IN = [name + ":k=2" * (name == "pass_at_k") for name in ADVANTAGES]


def estimator_of(value):
    function = LossConfig(advantages=value).estimator
    return Estimator(function.plugin("loss.advantages", vars(built_ins)), 1e-8)


def group(rewards, weights=None, **scores):
    scores, size = scores or {"only": rewards}, len(rewards)
    lengths, truncated = list(range(1, size + 1)), [i == size - 1 for i in range(size)]
    return Scores(rewards, lengths, truncated, scores, weights or dict.fromkeys(scores, 1.0))


def estimate(value, *groups):
    groups = [g if isinstance(g, Scores) else group(g) for g in groups]
    return estimator_of(value).advantages(groups, step=3)


@pytest.mark.parametrize("name", BUILT_IN)
def test_equal_missing_and_lone_rewards(name):
    flat, gap, lone, single, none = estimate(
        name, [0.7] * 7, [1, NAN, 0, 0, 0], [NAN, 1], [0.5], [NAN] * 2
    )
    assert (flat, lone, single, none) == ([0] * 7, [0, 0], [0.5], [0, 0])
    assert gap[0] > gap[1] == 0 > gap[2] and sum(gap) == pytest.approx(0, abs=1e-6)


def test_rloo_by_hand():
    assert estimate("rloo", [3, 0, 0, 1]) == [pytest.approx([8 / 3, -4 / 3, -4 / 3, 0])]


def test_batch_by_hand():
    # The batch's mean is 3, and its deviation sqrt((9 + 1 + 1 + 9) / 4).
    assert estimate("batch", [0, 2], [4, 6]) == [pytest.approx([-(5**-0.5), 5**-0.5])] * 2


def test_per_reward_by_hand():
    weights = {"big": 1.0, "small": 3.0}
    opposed = group([100, 3], weights, big=[100, 0], small=[0, 1])
    skipped = group([0, 100], weights, big=[0, 100], small=[NAN, NAN])
    # The sums are [1 - 3, -1 + 3] and [-1, 1], whose deviation is sqrt(2.5).
    expected = np.array([[-2, 2], [-1, 1]]) / 2.5**0.5
    np.testing.assert_allclose(estimate("per_reward", opposed, skipped), expected, rtol=1e-6)


@pytest.mark.parametrize(("right", "k"), [(1, 4), (3, 2), (3, 5), (4, 1)])
def test_pass_at_k_is_the_papers_closed_form(right, k):
    size, wrong = 8, 8 - right
    mean = 1 - math.comb(wrong, k) / math.comb(size, k)
    all_wrong = math.comb(wrong - 1, k - 1) / math.comb(size - 1, k - 1)
    expected = np.array([1 - mean] * right + [1 - mean - all_wrong] * wrong)
    (found,) = estimate(f"pass_at_k:k={k}", [1] * right + [0] * wrong)
    assert found == pytest.approx(expected / math.sqrt(mean * (1 - mean)), rel=1e-5)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_at_k_of_graded_rewards_is_a_mean_over_subsets(k):
    rewards = np.array([0.5, -1, 2, 0.5, 0, 0.25])
    subsets = np.array(list(itertools.combinations(range(6), k)))
    best = rewards[subsets].max(axis=1)
    expected = [(best[(subsets == i).any(1)].mean() - best.mean()) / best.std() for i in range(6)]
    assert estimate(f"pass_at_k:k={k}", rewards.tolist()) == [pytest.approx(expected, abs=1e-6)]


def test_pass_at_k_is_zero_once_every_subset_is_solved():
    assert estimate("pass_at_k:k=3", [1, 1, 0, 0]) == [[0] * 4]


def test_a_function_sees_only_the_responses_with_a_reward():
    calls = []

    def mine(rewards, **more):
        calls.append(more | {"rewards": rewards})
        return rewards * 2

    groups = group([1, NAN, 3], a=[1, 5, NAN], b=[0, 0, 3]), group([2, 2], a=[2, 2])
    assert estimate(mine, *groups) == [[2, 0, 6], [4, 4]]
    seen = calls[0]
    np.testing.assert_equal(seen.pop("batch").scores["b"], [[0, NAN, 3], [NAN] * 3])
    expected = {"rewards": [1, 3], "scores": {"a": [1, NAN], "b": [0, 3]}, "lengths": [1, 3]}
    expected |= {"truncated": [False, True], "weights": {"a": 1, "b": 1}, "step": 3, "eps": 1e-8}
    np.testing.assert_equal(seen, expected | {"batch_mean": 2, "batch_std": math.sqrt(0.5)})


def test_a_function_of_a_group_of_one_can_use_the_batchs_baseline():
    assert estimate(lambda rewards, batch_mean: rewards - batch_mean, [1], [0]) == [[0.5], [-0.5]]


@pytest.mark.parametrize(
    "function",
    [
        lambda r: r - r.mean(),
        lambda r: r - jnp.mean(r),
        lambda r: (r - r.mean()) / r.std(),
        lambda r: (r - r.mean()) / (r.std() + 1e-8),
    ],
)
def test_rounding_gives_equal_rewards_no_advantage(function):
    assert estimate(function, [0.7] * 7, [0.35] * 8, [0] * 3) == [[0] * 7, [0] * 8, [0] * 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda r: r.mean(), r"of shape \(2,\), not shape \(\)"),
        (lambda r: r[:, None], r"not shape \(2, 1\)"),
        (lambda r: None, "not None"),
        (lambda r: np.log(r), r"returned \[-inf, 0.0\] for the rewards \[0.0, 1.0\]"),
        (lambda r, batch: batch.rewards.sort(), "read-only"),
        (lambda r, length: r, "nothing supplies 'length'.*one of r, scores, lengths"),
    ],
)
def test_mistakes_name_the_key_and_the_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(InputError, match=f"loss.advantages: .*py, line {line}: .*{message}"):
        estimate(function, [0, 1])


def test_scores_that_cancel_give_no_advantage():
    assert estimate("per_reward", group([1, 3, 3], a=[1, 0, 0], b=[0, 3, 3])) == [[0, 0, 0]]


def test_a_value_that_the_user_has_bound_replaces_the_offered_one():
    def scaled(rewards, eps):
        return rewards * eps

    for value in (functools.partial(scaled, eps=0.5), (scaled, {"eps": 0.5})):
        assert estimate(value, [2, 4]) == [[1, 2]]
