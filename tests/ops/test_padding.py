import numpy as np
import pytest

from jgrpo.ops.padding import pad, pad_to_multiple, position_ids

ROWS, LENGTHS = np.array([[5, 6, 2, 8], [7, 2, 9, 9]]), np.array([4, 2])


@pytest.mark.parametrize(
    ("settings", "rows", "mask"),
    [
        ({"length": 5}, [[5, 6, 2, 8, 2], [7, 2, 2, 2, 2]], [[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]]),
        (
            {"length": 5, "side": "left"},
            [[2, 5, 6, 2, 8], [2, 2, 2, 7, 2]],
            [[0, 1, 1, 1, 1], [0, 0, 0, 1, 1]],
        ),
        ({"length": 3, "truncation": "right"}, [[5, 6, 2], [7, 2, 2]], [[1, 1, 1], [1, 1, 0]]),
        ({"length": 3, "truncation": "left"}, [[6, 2, 8], [7, 2, 2]], [[1, 1, 1], [1, 1, 0]]),
        (
            {"length": 3, "truncation": "left", "side": "left"},
            [[6, 2, 8], [2, 7, 2]],
            [[1, 1, 1], [0, 1, 1]],
        ),
    ],
)
def test_pad_keeps_content_that_equals_the_pad_id(call, settings, rows, mask):
    np.testing.assert_array_equal(call(pad, ROWS, LENGTHS, value=2, **settings), [rows, mask])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"length": 3}, "may not fit"),
        ({"length": 5, "side": "middle"}, "side must be"),
        ({"length": 5, "truncation": "both"}, "truncation must be"),
    ],
)
def test_pad_refuses(call, settings, message):
    with pytest.raises(ValueError, match=message):
        call(pad, ROWS, LENGTHS, **settings)


def test_pad_to_multiple(call):
    assert call(pad_to_multiple, ROWS, multiple=3, value=-1)[0].tolist() == [5, 6, 2, 8, -1, -1]
    assert call(pad_to_multiple, ROWS, multiple=5, side="left")[1].tolist() == [0, 7, 2, 9, 9]
    assert call(pad_to_multiple, ROWS, multiple=2).tolist() == ROWS.tolist()


def test_position_ids(call):
    mask = np.array([[0, 0, 1, 1], [1, 1, 1, 0]], bool)
    assert call(position_ids, mask).tolist() == [[0, 0, 0, 1], [0, 1, 2, 0]]
