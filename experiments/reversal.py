"""A config for reversing a list of words, which SmolLM2-135M-Instruct almost never does right."""

from ml_collections import ConfigDict

from jgrpo.config import preset

_TASK = "gym:word_sequence_reversal:min_words=3,max_words=5"


def get_config() -> ConfigDict:
    config = preset("quickstart")
    config.data.train = f"{_TASK},size=2000"
    config.data.eval = f"{_TASK},size=256"
    config.reward.verifier = "exact_match"
    config.rollout.max_new_tokens = 24
    config.eval.every = 0
    return config
