import jax
import numpy as np
import pytest

from jgrpo.batching.packing import Group, Packer, Sample, pack


def response(*tokens, advantage=1.0):
    return Sample(tokens, [-0.5] * len(tokens), advantage)


def context_of(packs, row, index):
    """Returns the tokens visible from `index`, and checks that their positions count up from 0."""
    seen = [k for k in range(index + 1) if index < packs.visible_until[row, k]]
    assert packs.positions[row, seen].tolist() == list(range(len(seen)))
    return packs.tokens[row, seen].tolist()


def test_the_layout_of_a_pack():
    groups = [
        Group([7, 8], [response(5, 6, 0), response(4, 0, advantage=-1), response(5, 3, 0)]),
        Group([7, 9], [response(1, advantage=2)]),
    ]
    (packs,) = pack(groups, length=10, rows=1)
    assert jax.tree.map(lambda x: x[0].tolist(), packs)._asdict() == {
        "tokens": [7, 8, 4, 5, 3, 6, 9, 0, 0, 0],
        "positions": [0, 1, 2, 2, 3, 3, 1, 0, 0, 0],
        "visible_until": [7, 6, 3, 6, 5, 6, 7, 8, 9, 10],
        "sources": [1, 2, 1, 3, 4, 1, 3, 5, 6, 0],
        "targets": [4, 0, 5, 3, 0, 5, 6, 0, 1, 0],
        "sequences": [0, 0, 1, 1, 1, 2, 2, 2, 3, -1],
        "advantages": [-1, -1, 1, 1, 1, 1, 1, 1, 2, 0],
        "sampler_logprobs": [-0.5] * 9 + [0],
        "relative_temperatures": [1] * 10,
        "experts": None,
    }


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("vocabulary", [2, 50])
def test_every_token_is_predicted_once_from_its_own_context(seed, vocabulary):
    rng = np.random.default_rng(seed)

    def tokens(longest):
        return rng.integers(vocabulary, size=rng.integers(1, longest + 1)).tolist()

    longest, rows = rng.choice([1, 3, 12]), int(rng.integers(1, 4))
    groups = [
        Group(tokens(9), [response(*tokens(longest)) for _ in range(rng.integers(1, 30))])
        for _ in range(rng.integers(1, 6))
    ]
    length = int(8 + longest + rng.integers(30))
    predictions = []
    packer = (Packer.for_updates if seed % 2 else Packer.plain)(length=length, rows=rows)
    for packs in packer.pack(groups):
        assert jax.tree.map(np.shape, packs) == jax.tree.map(np.shape, packer.shapes[0])
        for row in range(rows):
            used = packs.sequences[row] >= 0
            pairs = list(zip(packs.sources[row, used], packs.targets[row, used], strict=True))
            predictions += [[*context_of(packs, row, source), target] for source, target in pairs]
            assert len(set(pairs)) <= length
            end = max(packs.sources[row, used], default=-1) + 1
            assert len({tuple(context_of(packs, row, i)) for i in range(end)}) == end
    assert sorted(predictions) == sorted(
        [*group.prompt, *sample.tokens[: i + 1]]
        for group in groups
        for sample in group.samples
        for i in range(len(sample.tokens))
    )


def test_a_prompt_is_repeated_only_when_its_group_does_not_fit():
    group = Group([9] * 4, [response(i, 2, 3) for i in range(4)])
    assert [(p.tokens == 9).sum() for p in pack([group], length=12, rows=1)] == [4]
    assert [(p.tokens == 9).sum() for p in pack([group], length=11, rows=1)] == [4, 4]
    with pytest.raises(ValueError, match="do not fit"):
        pack([group], length=5, rows=1)


def test_identical_responses_take_the_room_of_one():
    group = Group([9] * 4, [response(*range(12), advantage=i) for i in range(5)])
    (packs,) = Packer.for_updates(length=15, rows=1).pack([group])
    assert packs.advantages[0].sum() == 12 * sum(range(5))


def test_prompts_with_the_same_start_are_packed_together():
    groups = [Group([i % 2] * 20 + [i], [response(1, 2, 3)]) for i in range(8)]
    assert len(pack(groups, length=20 + 4 * 3, rows=1)) == 2


@pytest.mark.parametrize(
    ("responses", "rows", "lengths"),
    [(7, 1, [512, 256]), (8, 1, [512, 512]), (4, 2, [256]), (5, 2, [512]), (11, 2, [512, 256])],
)
def test_a_half_empty_last_micro_batch_is_half_as_long(responses, rows, lengths):
    group = Group([9], [response(*[i] * 101) for i in range(responses)])
    batches = Packer.for_updates(length=512, rows=rows).pack([group])
    assert [packs.tokens.shape for packs in batches] == [(rows, length) for length in lengths]
    assert sum((packs.sequences >= 0).sum() for packs in batches) == 101 * responses


def test_a_sequence_that_needs_a_whole_pack_gets_one():
    (packs,) = Packer.for_updates(length=512, rows=2).pack([Group([9] * 257, [response(1)])])
    assert packs.tokens.shape == (2, 512)


def test_nothing_predicts_a_first_token():
    with pytest.raises(ValueError, match="cannot train on its first token"):
        pack([Group([], [response(1, 2)])], length=8, rows=1)
