import numpy as np
import pytest

from jgrpo.batching.packing import Group, Sample, pack


def response(*tokens, advantage=1.0):
    return Sample(tokens, [-0.5] * len(tokens), advantage)


def context_of(packs, row, index):
    """Returns the tokens visible from `index`, and checks that their positions count up from 0."""
    seen = [k for k in range(index + 1) if index < packs.visible_until[row, k]]
    assert packs.positions[row, seen].tolist() == list(range(len(seen)))
    return packs.tokens[row, seen].tolist()


def test_the_layout_of_a_pack():
    group = Group([7, 8], [response(5, 6, 0), response(4, 0, advantage=-1)])
    (packs,) = pack([group], length=7, rows=1)
    assert {name: x[0].tolist() for name, x in packs._asdict().items()} == {
        "tokens": [7, 8, 5, 6, 4, 0, 0],
        "positions": [0, 1, 2, 3, 2, 0, 0],
        "visible_until": [5, 5, 4, 4, 5, 6, 7],
        "sources": [1, 2, 3, 1, 4, 0, 0],
        "targets": [5, 6, 0, 4, 0, 0, 0],
        "sequences": [0, 0, 0, 1, 1, -1, -1],
        "advantages": [1, 1, 1, -1, -1, 0, 0],
        "sampler_logprobs": [-0.5] * 5 + [0, 0],
        "relative_temperatures": [1] * 7,
    }


@pytest.mark.parametrize("seed", range(30))
def test_every_token_is_predicted_once_from_its_own_context(seed):
    rng = np.random.default_rng(seed)

    def tokens(longest):
        return rng.integers(50, size=rng.integers(1, longest + 1)).tolist()

    longest, rows = rng.choice([1, 3, 12]), int(rng.integers(1, 4))
    groups = [
        Group(tokens(9), [response(*tokens(longest)) for _ in range(rng.integers(1, 30))])
        for _ in range(rng.integers(1, 6))
    ]
    length = int(8 + longest + rng.integers(30))
    predictions = []
    for packs in pack(groups, length=length, rows=rows):
        assert {x.shape for x in packs} == {(rows, length)}
        for row, i in np.argwhere(packs.sequences >= 0):
            predictions.append(
                [*context_of(packs, row, packs.sources[row, i]), packs.targets[row, i]]
            )
    assert sorted(predictions) == sorted(
        [*group.prompt, *sample.tokens[: i + 1]]
        for group in groups
        for sample in group.samples
        for i in range(len(sample.tokens))
    )


def test_a_prompt_is_repeated_only_when_its_group_does_not_fit():
    group = Group([9] * 4, [response(1, 2, 3)] * 4)
    assert [(p.tokens == 9).sum() for p in pack([group], length=12, rows=1)] == [4]
    assert [(p.tokens == 9).sum() for p in pack([group], length=11, rows=1)] == [4, 4]
    with pytest.raises(ValueError, match="do not fit"):
        pack([group], length=5, rows=1)
