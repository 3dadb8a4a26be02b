import itertools

import numpy as np
import pytest
import scipy.stats

from jgrpo.reporting import accuracy


@pytest.mark.parametrize("k", [1, 2, 3, 6])
def test_pass_at_k_is_the_mean_over_all_choices_of_k(k):
    solved = [0, 1, 2, 5, 6]
    expected = [
        np.mean([any(chosen) for chosen in itertools.combinations([1] * c + [0] * (6 - c), k)])
        for c in solved
    ]
    assert accuracy.pass_at(k, solved, 6) == pytest.approx(np.mean(expected))


def test_pass_at_k_takes_many_samples():
    assert accuracy.pass_at(1024, [1], 4096) == pytest.approx(0.25)
    assert accuracy.reported_ks(1) == [1]
    assert accuracy.reported_ks(10) == [1, 2, 4, 8, 10]


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 20), (7, 20), (20, 20), (62, 256)])
def test_with_one_sample_the_interval_is_wilsons(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    solved = [1] * right + [0] * (count - right)
    assert accuracy.interval(solved, [1] * len(solved)) == pytest.approx(tuple(expected), abs=1e-12)
    # Eight identical responses carry no more information than one.
    copies = [8 * x for x in solved]
    assert accuracy.interval(copies, [8] * len(copies)) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.2), (0.3, 3), (50, 50)])
def test_the_interval_covers_the_truth_95_times_in_100(a, b):
    rng = np.random.default_rng(0)
    trials = rng.binomial(8, rng.beta(a, b, (1000, 60))).tolist()
    intervals = [accuracy.interval(solved, [8] * len(solved)) for solved in trials]
    assert 0.925 < np.mean([low <= a / (a + b) <= high for low, high in intervals]) < 0.975
