import json

import numpy as np
import pytest

from jgrpo.learner.update import Updater
from jgrpo.system import InputError
from tests import runs

LOWERCASE = {
    "instruction_id_list": ["change_case:english_lowercase"],
    "kwargs": [{}],
    "topic": "ab",
}


@pytest.fixture
def settings(files, tmp_path):
    rows = [LOWERCASE | {"prompt": row["prompt"]} for row in runs.lines(files / "train.jsonl")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = f"data.train={tmp_path}/rows.jsonl:verifier=ifeval_guarded"
    return source, "data.eval=", "reward.function=", "num_steps=1"


def test_the_update_gets_each_tokens_credit(train, settings, tmp_path, monkeypatch):
    advantages, update = [], Updater.update

    def watched(self, state, groups, *more):
        advantages.append([sample.advantages for group in groups for sample in group.samples])
        return update(self, state, groups, *more)

    monkeypatch.setattr(Updater, "update", watched)
    for weight in (0, 1, 3):
        train(tmp_path / f"{weight}", *settings, f"reward.progress_weight={weight}")
    assert not any(map(np.ptp, advantages[0])) and any(map(np.ptp, advantages[1]))
    plain, once, thrice = map(np.concatenate, advantages)
    np.testing.assert_allclose(thrice - plain, 3 * (once - plain), atol=1e-6)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed=0", "no row has ifeval_guarded"),
        ("rollout.max_new_tokens=1025 trainer.pack_length=2048", "over 1,024 new tokens"),
        ("tools.functions=python", "cannot be used with tools"),
    ],
)
def test_progress_that_cannot_be_scored_is_refused(train, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "reward.progress_weight=1", *setting.split())
