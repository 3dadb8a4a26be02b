import dataclasses
from math import exp, log, sqrt

import jax
import numpy as np
import pytest

from jgrpo.config.sections.update import LossConfig
from jgrpo.learner.objective import objective_of
from jgrpo.ops.losses import Logprobs, Objective, Totals, kl_estimate, policy_loss

# Three sequences in two rows. The first has advantage 1 and ratios 1.5 and 1.1. The second has
# advantage -2 and ratio 0.5. The third has advantage -1 and ratio 1.25. Padding holds NaN.
SEQUENCES = np.array([[0, 0, 1], [0, -1, -1]])
ADVANTAGES = np.float32([[1, 1, -2], [-1, np.nan, np.nan]])
OLD = np.where(SEQUENCES >= 0, np.float32(log(0.4)), np.nan)
NEW = OLD + np.log(np.float32([[1.5, 1.1, 0.5], [1.25, 1, 1]]))
TOTALS = Totals(4.0, 3.0)


def loss_and_gradient(logprobs, advantages, sequences, totals, *, objective):
    def loss(new):
        given = logprobs._replace(new=new)
        return policy_loss(given, advantages, sequences, totals, objective=objective)

    (value, metrics), gradient = jax.value_and_grad(loss, has_aux=True)(logprobs.new)
    return value, gradient, metrics


def run(call, logprobs, objective, advantages=ADVANTAGES, sequences=SEQUENCES, totals=TOTALS):
    return call(loss_and_gradient, logprobs, advantages, sequences, totals, objective=objective)


@pytest.mark.parametrize(
    ("kind", "loss", "gradient", "clipped"),
    [
        ("grpo", ((-1.2 - 1.1) / 2 + 1.6 + 1.25) / 3, [0, -1.1 / 6, 0, 1.25 / 3], 2 / 4),
        ("dapo", (-1.28 - 1.1 + 1.6 + 1.25) / 4, [0, -1.1 / 4, 0, 1.25 / 4], 2 / 4),
        ("dr_grpo", (-1.2 - 1.1 + 1.6 + 1.25) / 30, [0, -1.1 / 30, 0, 1.25 / 30], 2 / 4),
        ("gspo", (-1.0004 + 2 * 0.9997 + 1.25) / 3, [0, 0, 0, 1.25 / 3], 3 / 4),
        (
            "cispo",
            (-1.28 * log(0.6) - 1.1 * log(0.44) + 2 * 0.5 * log(0.2) + 1.25 * log(0.5)) / 4,
            [-1.28 / 4, -1.1 / 4, 1 / 4, 1.25 / 4],
            1 / 4,
        ),
    ],
)
def test_each_method_by_hand(call, kind, loss, gradient, clipped):
    objective = objective_of(LossConfig(kind=kind), max_new_tokens=10)
    value, actual, metrics = run(call, Logprobs(NEW, OLD), objective)
    assert value == pytest.approx(loss, abs=1e-6)
    np.testing.assert_allclose(np.ravel(actual), [*gradient, 0, 0], atol=1e-6)
    assert metrics["clip_fraction"] == pytest.approx(clipped)


def test_gspo_has_one_ratio_for_a_sequence(call):
    objective = objective_of(LossConfig(kind="gspo", clip_low=0.9, clip_high=0.9), 10)
    value, gradient, _ = run(call, Logprobs(NEW, OLD), objective)
    ratio = sqrt(1.5 * 1.1)
    assert value == pytest.approx((-ratio + 2 * 0.5 + 1.25) / 3, abs=1e-6)
    np.testing.assert_allclose(gradient[0], [-ratio / 6, -ratio / 6, 1 / 3], atol=1e-6)


@pytest.mark.parametrize("surrogate", ["ppo", "gspo", "cispo"])
def test_without_old_logprobs_it_is_the_policy_gradient(call, surrogate):
    objective = Objective(surrogate=surrogate, clip_low=0, clip_high=0, denominator="token")
    _, gradient, _ = run(call, Logprobs(NEW), objective)
    np.testing.assert_allclose(gradient, -np.nan_to_num(ADVANTAGES) / 4, atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "kl", "slope"),
    [
        ("k1", 0.5, 0),
        ("k2", 0.125, 0),
        ("k3", exp(-0.5) - 1 + 0.5, 0),
        ("ratio_k1", 0.5 * (1.5 + 1.1 + 0.5 + 1.25) / 4, 0.5 * 1.5),
    ],
)
def test_kl_estimators_use_the_untruncated_logprobs(call, estimator, kl, slope):
    objective = Objective(kl_coef=0.1, kl_estimator=estimator, denominator="token")
    logprobs = Logprobs(NEW, OLD, untruncated=NEW - 1, reference=NEW - 1.5)
    value, gradient, metrics = run(call, logprobs, objective, 0 * ADVANTAGES)
    assert (value, metrics["kl"]) == pytest.approx((0.1 * kl, kl), abs=1e-6)
    assert gradient[0, 0] == pytest.approx(0.1 * slope / 4, abs=1e-6)


def test_kl_pulls_towards_the_reference(call):
    objective = Objective(kl_coef=1.0, denominator="token")
    _, gradient, _ = run(call, Logprobs(NEW, reference=NEW - 0.5), objective, 0 * ADVANTAGES)
    assert gradient[0, 0] == pytest.approx((1 - exp(-0.5)) / 4, abs=1e-6)


def test_truncated_importance_sampling(call):
    sampler = NEW - np.log(np.float32([[3, 1.5, 0.5], [1, 1, 1]]))
    objective = Objective(denominator="token", importance_cap=2.0)
    value, gradient, _ = run(call, Logprobs(NEW, sampler=sampler), objective)
    assert value == pytest.approx((-2 - 1.5 + 2 * 0.5 + 1) / 4, abs=1e-6)
    np.testing.assert_allclose(gradient[0], [-2 / 4, -1.5 / 4, 1 / 4], atol=1e-6)


@pytest.mark.parametrize("surrogate", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize("gap", [200, -200])
def test_a_huge_log_ratio_stays_finite(call, surrogate, gap):
    objective = Objective(surrogate=surrogate, kl_coef=0.1, importance_cap=2.0)
    zeros = np.zeros((2, 3), np.float32)
    logprobs = Logprobs(zeros + gap, old=zeros, sampler=zeros - gap, reference=zeros)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(run(call, logprobs, objective)))


@pytest.mark.parametrize("denominator", ["token", "sequence", "constant"])
def test_an_empty_batch_gives_zeros(call, denominator):
    objective = Objective(denominator=denominator)
    result = run(
        call, Logprobs(NEW), objective, sequences=-np.ones((2, 3), int), totals=Totals(0, 0)
    )
    assert not any(np.any(x) for x in jax.tree.leaves(result))


@pytest.mark.parametrize("field", ["kl_coef", "importance_cap"])
def test_an_option_without_its_logprobs_is_refused(field):
    objective = dataclasses.replace(Objective(), **{field: 1.0})
    with pytest.raises(ValueError, match=field):
        policy_loss(Logprobs(NEW), ADVANTAGES, SEQUENCES, TOTALS, objective=objective)


@pytest.mark.parametrize(
    ("estimator", "gradient"),
    [("k1", 0.0), ("k2", 0.2218), ("ratio_k1", 0.2218), ("k3", 0.3)],
)
def test_the_expected_gradient_of_each_kl_estimator(estimator, gradient):
    """The policy is a coin with p = 0.8, and the reference is one with q = 0.5.

    With respect to the policy's logit, the gradient of KL(policy || reference) is p (1 - p) log 4,
    and that of KL(reference || policy) is p - q.
    """

    def expectation(logit):
        logprobs = jax.nn.log_sigmoid(logit * np.float32([1, -1]))
        old = jax.lax.stop_gradient(logprobs)
        ratio = jax.numpy.exp(logprobs - old)
        return jax.numpy.exp(old) @ kl_estimate(logprobs, log(0.5), ratio, estimator=estimator)

    assert jax.grad(expectation)(log(4)) == pytest.approx(gradient, abs=1e-4)


def test_sapo_by_hand(call):
    objective = objective_of(LossConfig(kind="sapo:tau_positive=2,tau_negative=4"), 10)
    value, gradient, _ = run(call, Logprobs(NEW, OLD), objective)
    ratios, taus, advantages = np.array([[1.5, 1.1, 0.5, 1.25], [2, 2, 4, 4], [1, 1, -2, -1]])
    gates, shares = 1 / (1 + np.exp(-taus * (ratios - 1))), np.array([1, 1, 2, 2]) / 6
    assert value == pytest.approx(-(4 / taus * gates * advantages) @ shares, abs=1e-6)
    expected = -4 * gates * (1 - gates) * ratios * advantages * shares
    np.testing.assert_allclose(np.ravel(gradient)[:4], expected, atol=1e-6)


def test_rloo_takes_a_response_as_one_action(call):
    objective = objective_of(LossConfig(kind="rloo", clip_high=0.9), 10)
    value, gradient, _ = run(call, Logprobs(NEW, OLD), objective)
    assert value == pytest.approx((-1.65 + 2 * 0.8 + 1.25) / 3, abs=1e-6)
    np.testing.assert_allclose(np.ravel(gradient)[:4], [-0.55, -0.55, 0, 1.25 / 3], atol=1e-6)


def test_the_dual_clip_caps_the_ratio_only_under_a_negative_advantage(call):
    objective = objective_of(LossConfig(kind="dapo:dual_clip=1.05"), 10)
    value, gradient, metrics = run(call, Logprobs(NEW, OLD), objective)
    assert value == pytest.approx((-1.28 - 1.1 + 1.6 + 1.05) / 4, abs=1e-6)
    np.testing.assert_allclose(np.ravel(gradient)[:4], [0, -1.1 / 4, 0, 0], atol=1e-6)
    assert metrics["loss/dual_clip_fraction"] == 1 / 4


@pytest.mark.parametrize(
    ("mode", "weights", "masked"),
    [
        ("token_truncate", [1.4, 1.1, 0.5, 1.25], None),
        ("token_mask", [0, 1.1, 0.5, 1.25], 1 / 4),
        ("sequence_truncate", [1.4, 1.4, 0.5, 1.25], None),
        ("sequence_mask", [0, 0, 0.5, 1.25], 2 / 4),
    ],
)
def test_each_importance_mode_by_hand(call, mode, weights, masked):
    objective = objective_of(LossConfig(importance_mode=mode, importance_cap=1.4), 10)
    _, gradient, metrics = run(call, Logprobs(NEW, sampler=OLD), objective)
    expected = np.multiply(weights, [-1, -1, 2, 1]) / 4
    np.testing.assert_allclose(np.ravel(gradient)[:4], expected, atol=1e-6)
    assert metrics.get("mismatch/masked") == masked


def test_a_mode_turns_the_importance_weights_on():
    assert objective_of(LossConfig(importance_mode="sequence_mask"), 10).importance_cap == 2


def test_only_a_negative_response_far_from_its_sampler_is_masked(call):
    sampler = NEW + np.float32([[0.5, 0.5, 0.5], [0.1, 0, 0]])
    objective = Objective(denominator="token", off_policy_threshold=0.2)
    _, gradient, metrics = run(call, Logprobs(NEW, sampler=sampler), objective)
    np.testing.assert_allclose(np.ravel(gradient)[:4], [-1 / 4, -1 / 4, 0, 1 / 4], atol=1e-6)
    assert metrics["mismatch/off_policy"] == 1 / 4


def test_the_entropy_bonus_is_a_mean_over_tokens_under_any_denominator(call):
    entropy = np.float32([[1, 2, 3], [6, np.nan, np.nan]])
    objective = Objective(denominator="constant", constant_length=99, entropy_coef=0.5)
    assert run(call, Logprobs(NEW, entropy=entropy), objective, 0 * ADVANTAGES)[0] == -1.5


def test_a_function_may_reduce_over_responses_and_return_metrics(call):
    def mine(logprobs, advantages, sequence_mean, sequence_sum, **_):
        metrics = {"kl": sequence_sum(advantages > 0), "constant": 7}
        return -advantages * sequence_mean(logprobs) * advantages / advantages, metrics  # 0 / 0.

    objective = Objective(surrogate=mine, denominator="token")
    value, gradient, metrics = run(call, Logprobs(NEW), objective)
    assert value == pytest.approx((-log(0.6 * 0.44) + 2 * log(0.2) + log(0.5)) / 4)
    np.testing.assert_allclose(gradient, -np.nan_to_num(ADVANTAGES) / 4, atol=1e-6)
    assert metrics == {"loss/kl": 4 / 4, "loss/constant": 7}  # They never replace a built-in's.
