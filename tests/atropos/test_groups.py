import copy
import math

import numpy as np
import pytest

from jgrpo.atropos import pad_data_to_good_offset
from jgrpo.atropos.groups import Limits, RejectedError, read_group
from jgrpo.atropos.verdicts import shared_length
from tests.atropos.api import group

NAN = math.nan
TWO_TURNS = (7, -4, -4, 8), (9, 0)


def read(**fields):
    return read_group(group(**fields), Limits(vocabulary=20, length=10))


@pytest.mark.parametrize(
    "logprobs",
    [
        [[1, 1, 1, -0.1, 1, 1, -0.2], [1, 1, 1, -0.3, 0]],
        [[0, 0, 0, -0.1, 0, 0, -0.2], [-0.3, 0]],
        [[-0.1, -0.2], [-0.3, 0]],
    ],
)
def test_logprobs_land_on_their_tokens_in_either_layout(logprobs):
    first, second = read(responses=TWO_TURNS, inference_logprobs=logprobs)
    np.testing.assert_equal(first.logprobs, [NAN, NAN, NAN, -0.1, NAN, NAN, -0.2])
    np.testing.assert_equal(second.logprobs, [NAN, NAN, NAN, -0.3, 0])


@pytest.mark.parametrize("logprobs", [None, [], [None, []], [[1.0] * 6, [1.0] * 2]])
def test_logprobs_that_are_absent_or_placeholders_are_unknown(logprobs):
    assert all(np.isnan(own.logprobs).all() for own in read(inference_logprobs=logprobs))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([3, 1], [1, -1]), ([0.7] * 7, [0] * 7), ([0.4], [0.4]), ([0, 0, 3], [-0.707, -0.707, 1.414])],
)
def test_advantages_are_normalised_within_a_group(scores, expected):
    data = {"batch": [group(responses=[(7,)] * len(scores), scores=scores)]}
    (advantages,) = pad_data_to_good_offset(data, len(scores)).advantages
    assert advantages[:, 0].tolist() == pytest.approx(expected, abs=1e-3)


def test_supplied_advantages_replace_the_scores_and_an_override_zeroes_either():
    supplied = [[0.5, 0.25], [9, 9, 9, -1, -2]]
    first, second = read(responses=TWO_TURNS, advantages=supplied)
    assert first.advantage(7).tolist() == [0, 0, 0, 0.5, 0, 0, 0.25]
    assert second.advantage(7).tolist() == [0, 0, 0, -1, -2]
    zeroed = [{"set_advantage_to_zero": True}, {}]
    assert read(responses=TWO_TURNS, advantages=supplied, overrides=zeroed)[0].advantage(7) == 0
    assert [own.advantage(7) for own in read(overrides=zeroed)] == [0, 7]


def test_the_temperatures_order_of_priority():
    fields = {
        "overrides": [{"temperature": 0.1}, {"temperature": None}],
        "generation_params": {"temperature": 0.2},
        "group_overrides": {"temperature": 0.3},
    }
    for expected in [0.1, 0.2], [0.2, 0.2], [0.3, 0.3], [1, 1]:
        assert [own.temperature for own in read(**fields)] == expected
        fields = dict(list(fields.items())[1:])


@pytest.mark.parametrize(
    ("fields", "reason", "cause"),
    [
        ({"scores": [1]}, "lengths", "2 sequences, and 1 scores"),
        ({"masks": [[-100] * 6, [-100] * 4]}, "lengths", "5 tokens, and its mask 4"),
        ({"masks": None}, "lengths", "and 0 masks"),
        ({"inference_logprobs": [[-1] * 4, [-1] * 2]}, "lengths", "3 of them trained, and 4 inf"),
        ({"advantages": [[1, 1, 1]]}, "lengths", "and 1 advantages"),
        ({"overrides": [{}]}, "lengths", "and 1 overrides"),
        ({"prompt": [1, 20]}, "vocabulary", "token 20 is outside"),
        ({"prompt": [-1]}, "vocabulary", "token -1 is outside"),
        ({"prompt": [1] * 8}, "too_long", "11 tokens, and a pack"),
        ({"masks": [[0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]}, "masks", "other values than -100"),
        ({"generation_params": {"temperature": 0}}, "temperature", "above 0, not 0"),
        ({"overrides": [{}, {"temperature": -1}]}, "temperature", "above 0, not -1"),
        ({"group_overrides": {"temperature": "hot"}}, "temperature", "above 0, not 'hot'"),
        ({"images": ["..."]}, "images", "text only"),
        ({"scores": [1, NAN]}, "malformed", "scores are not lists of finite"),
        ({"scores": [1, 1e39]}, "malformed", "scores are not lists of finite"),
        ({"scores": [1, None]}, "malformed", "scores are not lists of finite"),
        ({"prompt": [1.5]}, "malformed", "tokens are not lists of whole"),
        ({"prompt": [[1], 2]}, "malformed", "tokens are not lists of whole"),
        ({"tokens": []}, "malformed", "no sequences"),
        ({"tokens": "ab"}, "malformed", "tokens are not a list"),
        ({"overrides": [1, 2]}, "malformed", "1 in place of a dict"),
    ],
)
def test_a_malformed_group_is_rejected_with_its_reason(fields, reason, cause):
    with pytest.raises(RejectedError, match=cause) as caught:
        read(**fields)
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([(7, 8), (7, 8)], 3),  # Trained tokens are never shared, even when they are equal.
        ([(-4, -5, 7), (-4, -6, 7)], 4),
        ([(-4, -5, 7), (-4, 5)], 4),
        ([(-4, 7), (-4,)], 3),
    ],
)
def test_the_common_prefix(responses, expected):
    assert shared_length(read(responses=responses)) == expected


def test_dense_batches_are_shifted_and_drop_nothing():
    logprobs = [[1, 1, 1, -0.1, 1, 1, -0.2], [-0.3, -0.4]]
    fields = {"inference_logprobs": logprobs, "generation_params": {"temperature": 0.5}}
    data = {"batch": [group(responses=TWO_TURNS, **fields), group(responses=[(7,)], scores=[2])]}
    before = copy.deepcopy(data)
    batches = pad_data_to_good_offset(data, 2)
    assert data == before
    assert [[x.shape for x in field] for field in batches] == [
        [shape] * 2 for shape in [(2, 64), (2, 64), (2, 1), (2, 1, 1), (2, 64)]
    ]
    tokens, labels, advantages, temperatures, logprobs = map(np.concatenate, batches)
    assert tokens[0, :6].tolist() == [1, 5, 6, 7, 4, 4]
    assert [{t: x for t, x in enumerate(row) if x != -100} for row in labels.tolist()] == [
        {2: 7, 5: 8},
        {2: 9, 3: 0},
        {2: 7},
        {},
    ]
    np.testing.assert_allclose(logprobs[labels != -100], [-0.1, -0.2, -0.3, -0.4, NAN])
    assert not logprobs[labels == -100].any()
    np.testing.assert_allclose(advantages.ravel(), [1, -1, 2, 0], atol=1e-5)
    assert temperatures.ravel().tolist() == [0.5, 0.5, 1, 1]
    assert pad_data_to_good_offset(data, 2, extract_inference_logprobs=False).logprobs is None


@pytest.mark.parametrize(("length", "width"), [(2, 64), (65, 64), (66, 128)])
def test_dense_batches_are_multiples_of_64_after_the_shift(length, width):
    own = group([1] * (length - 1), [(7,)], [1], advantages=[[0.5]])
    batches = pad_data_to_good_offset({"batch": [own]}, 1)
    assert (batches.tokens[0].shape, batches.logprobs) == ((1, width), None)
    assert (batches.labels[0][0, length - 2], batches.advantages[0][0, length - 2]) == (7, 0.5)


def test_dense_batches_of_nothing_and_of_mistakes():
    assert pad_data_to_good_offset({"batch": None}, 4) == ([], [], [], [], None)
    with pytest.raises(ValueError, match="group 1: it has images"):
        pad_data_to_good_offset({"batch": [group(), group(images=["x"])]}, 4)
    with pytest.raises(ValueError, match="a reply of /batch"):
        pad_data_to_good_offset([group()], 4)
