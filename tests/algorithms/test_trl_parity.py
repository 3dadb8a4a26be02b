"""Each method that TRL also has moves a tiny model's weights as TRL does, on the same responses."""

import json
import runpy
from pathlib import Path

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.parity

# SGD, because Adam would hide a wrong scale. Several updates a step, so that ratios are not 1.
COMMON = "num_steps=3 data.eval= stream.filter_equal_rewards=false optimizer.kind=sgd"
COMMON += " optimizer.learning_rate=0.3 optimizer.max_grad_norm=0 trainer.epochs=3"
CENTRED = "loss.advantages=centered"
STALE = f"{CENTRED} stream.async_steps=2"
SECOND = "reward.function={files}/rewards.py:sevens reward.function={files}/rewards.py:has_seven"

# A method's settings, and a change to TRL's arguments that leaves the method out.
CASES = {
    "dapo": (CENTRED, {"epsilon_high": 9.0}),
    "grpo with KL": (f"loss.kind=grpo {CENTRED} loss.kl_coef=0.5", {"beta": 0.0}),
    "dr_grpo": ("loss.kind=dr_grpo", {"scale_rewards": "group"}),
    "gspo": (f"loss.kind=gspo {CENTRED}", {"importance_sampling_level": "token"}),
    "cispo": (f"loss.kind=cispo {CENTRED}", {"loss_type": "dapo", "epsilon_high": 0.28}),
    "sapo": (f"loss.kind=sapo:tau_negative=20 {CENTRED}", {"sapo_temperature_neg": 1.0}),
    "rloo": ("loss.kind=rloo optimizer.learning_rate=0.03", {"epsilon_high": 9.0}),
    "dual clip": (f"loss.kind=dapo:dual_clip=1.01 loss.clip_high=0.01 {CENTRED}", {"delta": None}),
    "batch": ("loss.advantages=batch trainer.epochs=1", {"scale_rewards": "group"}),
    "per_reward": (
        f"loss.advantages=per_reward trainer.epochs=1 {SECOND}:weight=0.2",
        {"multi_objective_aggregation": "sum_then_normalize"},
    ),
    "entropy bonus": (f"{CENTRED} loss.entropy_coef=0.1", {"entropy_coef": 0.0}),
    "high entropy": (
        f"{CENTRED} loss.top_entropy_fraction=0.2 trainer.epochs=1",
        {"top_entropy_quantile": 1.0},
    ),
    "length penalty": (f"{CENTRED} reward.overlong_buffer=4", None),
    "sequence mask": (
        f"{STALE} loss.importance_mode=sequence_mask loss.importance_cap=1.1",
        {"vllm_importance_sampling_mode": "sequence_truncate"},
    ),
    "off-policy mask": (
        f"{STALE} loss.off_policy_threshold=0.05",
        {"off_policy_mask_threshold": None},
    ),
}


def comparer(name):
    return runpy.run_path(str(Path(__file__).parents[2] / f"experiments/{name}.py"))["compare"]


@pytest.fixture(scope="module")
def compare():
    return comparer("trl_replay")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"), architectures=["LlamaForCausalLM"])


@pytest.mark.parametrize("name", CASES)
def test_the_weights_move_as_in_trl(train, compare, model, files, tmp_path, capsys, name):
    settings, without = CASES[name]
    train(tmp_path, f"model.name={model}", *COMMON.split(), *settings.format(files=files).split())
    result = compare(tmp_path)
    control = compare(tmp_path, **without) if without else None
    capsys.readouterr()
    print(f"{name}: {result}; without it: {control}")
    assert result["cosine"] > 0.999
    assert result["size"] == pytest.approx(1, abs=0.03)
    assert not control or control["cosine"] < 0.999


MARKED = tiny.TEMPLATE.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
)
# A row from a chat, its chat template, and the argument of TRL's that masks its prompts.
ROWS = {
    "messages": (lambda c: {"messages": c}, "marked.jinja", "assistant_only_loss"),
    "chats": (lambda c: {"prompt": c[:-1], "completion": c[-1:]}, "", "completion_only_loss"),
    "text": (
        lambda c: {"prompt": c[0]["content"], "completion": c[1]["content"]},
        "none",
        "completion_only_loss",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_supervised_training_moves_them_as_in_trl(fine_tune, model, tmp_path, monkeypatch, name):
    (row, template, masking), compare = ROWS[name], comparer("trl_sft")
    monkeypatch.chdir(tmp_path)
    Path("marked.jinja").write_text(MARKED)
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row(runs.chat(n)))}\n" for n in range(14)))
    settings = f"model.name={model}", f"data.chat_template={template}", "num_steps=5"
    settings += "optimizer.kind=sgd", "optimizer.learning_rate=0.05", "optimizer.max_grad_norm=0"
    fine_tune(run := tmp_path / "run", *settings, data="rows.jsonl")
    result, control = compare(run), compare(run, **{masking: False})
    print(f"{name}: {result}; without the mask: {control}")
    assert result["cosine"] > 0.999 > control["cosine"]
    assert result["size"] == pytest.approx(1, abs=0.03)
