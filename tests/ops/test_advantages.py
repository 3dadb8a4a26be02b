import numpy as np
import pytest

from jgrpo.ops.advantages import group_advantages, is_informative

NAN = np.nan


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("centered", [[3, -1, -1, -1], [-1, 0, 1, 0]]),
        ("standard", [[3**0.5, *[-(3**-0.5)] * 3], [-1, 0, 1, 0]]),
    ],
)
def test_by_hand_with_a_missing_reward(call, kind, expected):
    rewards = np.float32([[4, 0, 0, 0], [1, NAN, 3, NAN]])
    np.testing.assert_allclose(call(group_advantages, rewards, kind=kind), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["standard", "centered"])
@pytest.mark.parametrize(
    "group", [[0.1] * 3, [0.7] * 7, [0.35] * 8, [1, 1, NAN, 1], [NAN, 5], [NAN] * 4]
)
def test_equal_rewards_give_exactly_zero(call, kind, group):
    rewards = np.float32([group, range(len(group))])
    assert call(group_advantages, rewards, kind=kind)[0].tolist() == [0] * len(group)
    assert call(is_informative, rewards).tolist() == [False, True]
