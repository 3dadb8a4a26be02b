"""An update on prefix trees, against the gradient of separate sequences that nothing has packed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.algorithms.methods import METHODS
from jgrpo.batching.packing import Group, Packer, Sample
from jgrpo.config.sections.update import OptimizerConfig, TrainerConfig
from jgrpo.learner.gradient import PolicyModel, accumulator
from jgrpo.learner.optimizer import Optimizer, init_state
from jgrpo.learner.update import Updater
from jgrpo.models.hf.weights import param_shapes
from jgrpo.ops.losses import Logprobs, Objective, Totals, policy_loss
from jgrpo.ops.sampling import Distribution
from tests import tiny

SGD = Optimizer.of(OptimizerConfig(kind="sgd", max_grad_norm=0.0, weight_decay=0.0))
LONGEST = 40


def squared(logprobs, advantages, sequence_mean, **_):
    """A user's loss that is not linear in the advantage, and not 0 without one."""
    return (sequence_mean(logprobs) + logprobs - advantages) ** 2 / 10


OBJECTIVES = {
    name: Objective(
        surrogate=method.surrogate,
        clip_low=method.clip_low,
        clip_high=method.clip_high,
        denominator=method.denominator,
        constant_length=20,
        sampler_is_old=True,
    )
    for name, method in METHODS.items()
} | {
    "kl": Objective(kl_coef=0.3),
    "entropy": Objective(entropy_coef=0.3),
    "masks": Objective(importance_cap=1.1, importance_mode="sequence_mask", off_policy_threshold=0),
    "own": Objective(surrogate=squared),
}


def random_groups(seed, count):
    """Prompts share two levels of starts. Responses repeat, branch, and hold tools' turns."""
    rng = np.random.default_rng(seed)

    def tokens(most):
        return rng.integers(len(tiny.VOCABULARY), size=rng.integers(1, most + 1)).tolist()

    system = tokens(6)
    starts, groups = [system + tokens(6), system + tokens(6), []], []
    for _ in range(count):
        prompt = starts[rng.integers(3)] + tokens(6)
        prompt = groups[-1].prompt if groups and rng.random() < 0.2 else prompt
        responses = [tokens(12)]
        for _ in range(5):
            start = responses[rng.integers(len(responses))][: rng.choice([0, 2, 5, 12])]
            responses.append(start if start and rng.random() < 0.5 else start + tokens(8))
        samples = []
        for response in responses:
            mask = np.ones(len(response), bool)
            mask[rng.integers(1, 4) :][: rng.choice([0, 0, 3])] = False
            advantage = [0.0, rng.normal(), rng.normal(), rng.normal(size=len(response))]
            logprobs = rng.normal(-3.4, 0.3, len(response))
            temperature = rng.choice([1, 1, 1, 0.5])
            samples.append(
                Sample(response, logprobs, advantage[rng.integers(4)], mask, temperature)
            )
        groups.append(Group(prompt, samples))
    return groups


@functools.partial(jax.jit, static_argnums=0)
def scores(model, params, tokens, temperatures):
    logits = jax.vmap(functools.partial(tiny.logits, model, params))(tokens)[:, :-1]
    logprobs = jax.nn.log_softmax(logits / temperatures[:, None, None])
    chosen = jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0]
    return chosen, -(jnp.exp(logprobs) * logprobs).sum(axis=-1)


def unpacked(model, params, reference, groups, objective):
    """The loss and its gradient, with each response in a row of its own."""
    pairs = [(prompt, sample) for prompt, samples in groups for sample in samples]
    tokens = np.array([np.resize([*prompt, *sample.tokens], LONGEST) for prompt, sample in pairs])
    inputs = tokens, np.float32([sample.relative_temperature for _, sample in pairs])
    advantages, sampler = np.zeros((2, len(pairs), LONGEST - 1), np.float32)
    sequences = np.full(sampler.shape, -1)
    for row, (prompt, sample) in enumerate(pairs):
        at = row, len(prompt) - 1 + sample.trained
        advantages[at], sequences[at] = sample.advantages, 0
        sampler[at] = sample.logprobs[sample.trained]
    totals, theirs = (
        Totals((sequences == 0).sum(), len(pairs)),
        scores(model, reference, *inputs)[0],
    )

    def loss(new, entropy):
        old = sampler if objective.sampler_is_old else None
        logprobs = Logprobs(new, old, sampler, None, theirs, entropy)
        return policy_loss(logprobs, advantages, sequences, totals, objective=objective)[0]

    both, pull_back = jax.vjp(lambda params: scores(model, params, *inputs), params)
    value, cotangents = jax.jit(jax.value_and_grad(loss, (0, 1)))(*both)
    return float(value), pull_back(cotangents)[0]


def updated(model, params, groups, objective, reference=None, **settings):
    """The gradient that an update applies, and its metrics."""
    policy, length = PolicyModel(model, Distribution(), logit_chunk=16), settings.pop("length", 64)
    updater = Updater(
        policy, objective, SGD, TrainerConfig(**settings), pack_length=length, reference=reference
    )
    state = init_state(SGD, jax.tree.map(jnp.copy, params), model.layout)
    state, metrics = updater.update(state, groups, 1.0, np.random.default_rng(0))
    return jax.tree.map(np.subtract, params, state.params), metrics


def assert_same_gradient(folder, groups, objective, mesh="1x1x1", **settings):
    plain, params = tiny.load(folder)
    reference = tiny.perturbed(params, 0.05, seed=1)
    loss, expected = unpacked(plain, params, reference, groups, objective)
    reference = reference if objective.kl_coef else None
    gradient, metrics = updated(*tiny.load(folder, mesh), groups, objective, reference, **settings)
    largest = max(np.abs(x).max() for x in jax.tree.leaves(expected))
    assert largest > 1e-3
    tiny.assert_trees_close(gradient, expected, atol=2e-5 * largest + 2e-7)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    return metrics


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_loss_has_the_gradient_of_separate_sequences(tiny_folder, name):
    for seed in range(3):
        assert (
            assert_same_gradient(tiny_folder, random_groups(seed, 6), OBJECTIVES[name])["packs"] > 1
        )


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "lanes"), [("1x1x1", 2), ("1x2x2", 1)])
def test_long_packs_have_that_gradient_too(tiny_folder, mesh, lanes):
    """They end on a half-length micro-batch, and their last layer may skip half of the tokens."""
    seen = set()
    for seed, count in enumerate([60, 60, 70, 70, 70, 70]):
        groups = random_groups(seed, count)
        if seed % 2:  # Only each response's last token is trained on.
            groups = [Group(prompt, list(map(only_the_end, own))) for prompt, own in groups]
        for packs in Packer.for_updates(length=512, rows=3 - lanes).pack(groups):
            predicting = max(len(set(row)) for row in packs.sources)
            seen.add((packs.tokens.shape[1], packs.tokens.shape[1] == 512 and predicting <= 256))
        objective = Objective(entropy_coef=0.1)
        assert_same_gradient(tiny_folder, groups, objective, mesh, length=512, lanes=lanes)
    assert seen == {(256, False), (512, False), (512, True)}


def only_the_end(sample):
    return sample._replace(mask=np.arange(len(sample.tokens)) == len(sample.tokens) - 1)


def test_a_response_without_an_advantage_is_computed_only_if_a_term_reads_it(tiny_model):
    rng = np.random.default_rng(0)
    samples = [Sample([i, *rng.integers(28, size=39)], [-3.0] * 40, 0.0) for i in range(6)]
    groups = [Group([1, 2], [samples[0]._replace(advantage=1.0), *samples[1:]])]
    _, skipped = updated(*tiny_model, groups, OBJECTIVES["dapo"])
    _, alone = updated(*tiny_model, [Group([1, 2], groups[0].samples[:1])], OBJECTIVES["dapo"])
    assert (skipped["packs"], skipped["tokens/trained"]) == (1, 240)
    assert skipped["entropy"] == pytest.approx(alone["entropy"])
    assert skipped["loss"] == pytest.approx(alone["loss"] / 6)
    for name in "entropy", "own":
        assert updated(*tiny_model, groups, OBJECTIVES[name])[1]["packs"] == 6
    assert not Objective(top_entropy_fraction=0.5).is_zero_without_advantage

    gradient, metrics = updated(*tiny_model, [Group([1, 2], samples)], OBJECTIVES["dapo"])
    assert (metrics["packs"], metrics["updates/applied"], metrics["grad_norm"]) == (1, 1, 0)
    assert not any(x.any() for x in jax.tree.leaves(gradient))


def test_only_a_long_pack_has_a_second_last_layer_for_half_of_its_tokens(tiny_model):
    model = tiny_model[0]
    accumulate, params = (
        accumulator(PolicyModel(model, Distribution()), Objective()),
        param_shapes(model),
    )
    for length in 510, 512:
        batch = Packer.for_updates(length=length, rows=1).shapes[0], None, None, Totals(1.0, 1.0)
        text = accumulate.lower(params, params, *batch).as_text()
        mlp = f"1x{length // 2}x{model.architecture.mlp_size}xf32"
        assert (mlp in text) == (length == 512)


@pytest.mark.slow
def test_tokens_are_chosen_by_entropy_across_packs_of_both_lengths(tiny_model):
    groups, objective = random_groups(0, 70), Objective(top_entropy_fraction=0.3)
    packed = Packer.for_updates(length=512, rows=1).pack(groups)
    assert len({packs.tokens.shape for packs in packed}) == 2
    gradient, metrics = updated(*tiny_model, groups, objective, length=512)
    assert metrics["tokens/selected_fraction"] == pytest.approx(0.3, abs=0.01)
    tiny.assert_trees_close(gradient, updated(*tiny_model, groups, objective)[0], atol=1e-6)
