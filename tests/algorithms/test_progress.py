import numpy as np

from jgrpo.algorithms.progress import token_advantages


def curves(*responses):
    return [np.array(scores, float).reshape(len(scores), -1) for scores in responses]


def test_a_change_of_score_goes_to_its_token_and_fades_before_it():
    # Half of the group reaches the goal, so it weighs 0.5, and the baseline takes half of that.
    better, worse = token_advantages(curves([0, 0, 1, 1], [0, 0, 0, 0]), discount=0.5)
    np.testing.assert_allclose(better, [0.0625, 0.125, 0.25, 0])
    np.testing.assert_allclose(worse, -better)


def test_ending_is_blamed_for_what_the_others_go_on_to_gain():
    _, short = token_advantages(curves([0, 0, 1], [0, 0]), discount=0.5)
    np.testing.assert_allclose(short, [-0.0625, -0.125])


def test_a_goal_that_all_reach_gives_no_credit_for_reaching_it_sooner():
    sooner, later = [[1, 0], [1, 0], [1, 1]], [[0, 0], [0, 0], [1, 0]]
    both = token_advantages(curves(sooner, later), discount=0.8)
    second = token_advantages(curves([0, 0, 1], [0, 0, 0]), discount=0.8)
    np.testing.assert_allclose(both, second)
