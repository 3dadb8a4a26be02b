import numpy as np

from jgrpo.ops.masks import attention_mask, length_mask, response_mask


def test_length_mask(call):
    assert call(length_mask, np.array([0, 2]), length=3).tolist() == [[0, 0, 0], [1, 1, 0]]


def test_response_mask(call):
    mask = call(response_mask, np.array([1, 2]), np.array([2, 0]), length=4)
    assert mask.tolist() == [[0, 1, 1, 0], [0, 0, 0, 0]]


def test_attention_mask(call):
    shared_prompt, hidden_token = call(attention_mask, np.array([[4, 3, 3, 4, 5], [5, 1, 5, 5, 5]]))
    assert shared_prompt.tolist() == [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [1, 0, 0, 1, 0],
        [0, 0, 0, 0, 1],
    ]
    assert not hidden_token[:, 1].any()
