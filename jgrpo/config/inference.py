"""The config for using a model without training: its run's settings, with the user's on top."""

from collections.abc import Mapping
from typing import Any

from jgrpo.config.keys import flatten, to_config_dict
from jgrpo.config.recorded import is_placeholder
from jgrpo.config.schema import KEYS, Config, make_config
from jgrpo.config.validation import validate
from jgrpo.system import InputError, log


def _keys(prefixes: str) -> frozenset[str]:
    return frozenset(path for path in KEYS if path.startswith(tuple(prefixes.split())))


_SAMPLING = _keys(
    "deterministic model. lora. mesh. hosts. tools. sandbox. data.chat_template data.system_ "
    "data.replace_system_prompt data.date data.templated rollout.max_new_tokens rollout.stop "
    "rollout.keep_special_tokens rollout.slots rollout.cache_gib"
) - {"tools.mask_output"}
EXPORT_KEYS = _keys(
    "model.name model.revision model.trust_remote_code data.chat_template data.system_"
)
POLICY_KEYS = _SAMPLING | {"trainer.remat", "trainer.logit_chunk"}
EVALUATION_KEYS = _SAMPLING | (
    _keys("seed data. reward. code. judge. eval. rollout.engine vllm. console.")
    - _keys("data.train eval.every vllm.sync_every reward.overlong_ reward.progress_")
)
EVALUATION_KEYS -= {"lora.rank", "lora.alpha", "lora.targets"}

_MACHINE_KEYS = _keys("mesh. hosts. rollout.engine vllm. deterministic")
_WEIGHT_KEYS = _keys("model.name model.revision lora.")
_SYSTEM_PROMPT = _keys("data.system_prompt")  # The text and the file, of which one may be set.


def _checked(values: Mapping[str, Any]) -> Config:
    config = make_config(values)
    validate(config, trainer=None)
    return config


def machine_config(given: Mapping[str, Any]) -> Config:
    """Returns the hardware settings alone, to set up the process before a checkpoint is opened."""
    return _checked({key: given[key] for key in _MACHINE_KEYS & given.keys()} | {"model.name": "?"})


def inference_config(
    given: Mapping[str, Any], keys: frozenset[str], of_the_run: Mapping[str, Any] | None = None
) -> Config:
    """Builds a config from the `keys` in `given`, then from a run's settings, then from defaults.

    The run's `lora` keys are left out, since its checkpoint describes the adapter.
    """
    values = {key: value for key, value in given.items() if key in keys}
    if of_the_run is None:
        return _checked(values)
    known = (keys | _WEIGHT_KEYS) & of_the_run.keys()
    trained = flatten(to_config_dict(Config, {key: of_the_run[key] for key in known}))
    wanted = flatten(to_config_dict(Config, given))
    for key in sorted(given.keys() & (keys | _WEIGHT_KEYS) - _MACHINE_KEYS):
        if wanted[key] != trained[key] and key in _WEIGHT_KEYS:
            raise InputError(f"{key} is {wanted[key]!r}, but the run trained with {trained[key]!r}")
        if wanted[key] != trained[key]:
            log.info(
                "unlike in the run, %s is %.200r and not %.200r", key, wanted[key], trained[key]
            )
    replaced = values.keys() | (_SYSTEM_PROMPT if _SYSTEM_PROMPT & values.keys() else set())
    inherited = {key: trained[key] for key in sorted(keys - _MACHINE_KEYS - replaced)}
    if values.get("rollout.engine") == "vllm":  # Every run records this key, set or not.
        inherited.pop("rollout.slots", None)
    if lost := [key for key, value in inherited.items() if is_placeholder(value)]:
        raise InputError(
            f"the run was given {' and '.join(lost)} in Python, which it has not kept; set "
            f"{'it' if len(lost) == 1 else 'them'} again"
        )
    return _checked({k: v for k, v in (inherited | values).items() if not k.startswith("lora.")})
