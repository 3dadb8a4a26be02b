"""What must hold for every entry of the table. A new method is tested by being listed there."""

import jax
import numpy as np
import pytest

from jgrpo.algorithms.methods import METHODS
from jgrpo.config.flags import parse_flags
from jgrpo.config.idle import idle_settings
from jgrpo.config.keys import replace_keys
from jgrpo.config.schema import make_config
from jgrpo.config.sections.update import LossConfig
from jgrpo.learner.objective import objective_of
from jgrpo.ops.losses import Logprobs, Totals, policy_loss

each_method = pytest.mark.parametrize("kind", METHODS)

# Three responses in two rows. Padding holds NaN.
SEQUENCES = np.array([[0, 0, 1], [0, -1, -1]])
ADVANTAGES = np.float32([[1, 1, -2], [-1, np.nan, np.nan]])
OLD = np.log(np.float32([[0.4, 0.2, 0.5], [0.3, np.nan, np.nan]]))
NEW = OLD + np.log(np.float32([[1.5, 0.9, 0.5], [1.0002, 1, 1]]))


def loss_and_gradient(kind, new, old, advantages=ADVANTAGES, sequences=SEQUENCES, **keys):
    objective = objective_of(LossConfig(kind=kind, **keys), max_new_tokens=10)

    def loss(new):
        logprobs, totals = Logprobs(new, old), Totals(4.0, 3.0)
        return policy_loss(logprobs, advantages, sequences, totals, objective=objective)[0]

    return jax.jit(jax.value_and_grad(loss))(new)


@each_method
def test_it_is_a_choice_of_the_flag_and_is_in_the_help(kind, capsys):
    config, _ = parse_flags(["--config=quickstart", "--workdir=x", f"--config.loss.kind={kind}"])
    assert config.loss.method == METHODS[kind]
    with pytest.raises(SystemExit):
        parse_flags(["--help"])
    assert "".join(METHODS[kind].summary.split()) in "".join(capsys.readouterr().out.split())


@each_method
def test_descent_raises_the_likelihood_of_the_better_responses(kind):
    _, gradient = loss_and_gradient(kind, OLD, OLD)
    np.testing.assert_array_equal(np.sign(-gradient), np.sign(np.nan_to_num(ADVANTAGES)))


@each_method
def test_packing_and_padding_change_nothing(kind):
    def one_row(x):
        return x[SEQUENCES >= 0][None]

    value, gradient = loss_and_gradient(kind, NEW, OLD)
    repacked = *map(one_row, (NEW, OLD, ADVANTAGES)), np.array([[0, 0, 1, 2]])
    other_value, other_gradient = loss_and_gradient(kind, *repacked)
    assert value == pytest.approx(float(other_value), abs=1e-6)
    assert np.abs(one_row(gradient) - other_gradient).max() < 1e-6


@each_method
@pytest.mark.parametrize("gap", [200, -200])
def test_a_huge_log_ratio_stays_finite(kind, gap):
    assert all(np.isfinite(x).all() for x in loss_and_gradient(kind, OLD + gap, OLD))


@each_method
@pytest.mark.parametrize("bound", ["clip_low", "clip_high"])
def test_a_clip_bound_has_an_effect_or_a_warning(kind, bound):
    losses = {float(loss_and_gradient(kind, NEW, OLD, **{bound: x})[0]) for x in (0.01, 0.9)}
    config = make_config({f"loss.{bound}": 0.9, "trainer.epochs": 2})
    config = replace_keys(config, {"loss.kind": kind})
    is_warned_of = f"loss.{bound} has no effect" in "".join(idle_settings(config))
    assert is_warned_of == (len(losses) == 1), f"set {bound}=None just if the loss ignores it"


@pytest.mark.parametrize("kind", [kind for kind in METHODS if METHODS[kind].on_policy_twin])
def test_its_twin_has_the_same_gradient_on_policy(kind):
    kinds = kind, METHODS[kind].on_policy_twin
    np.testing.assert_allclose(*(loss_and_gradient(own, OLD, OLD)[1] for own in kinds), atol=1e-6)
