"""Training and loading from Python, in a script or a notebook."""

import dataclasses
import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
from ml_collections import ConfigDict

from jgrpo.config.flags import local_workdir, starting_point
from jgrpo.config.idle import warn_of_idle_settings
from jgrpo.config.inference import POLICY_KEYS, machine_config
from jgrpo.config.keys import flatten, to_config_dict
from jgrpo.config.schema import Config, make_config
from jgrpo.config.validation import validate
from jgrpo.policy import Policy, policy_of
from jgrpo.system import InputError, hosts
from jgrpo.system.errors import REPORTED
from jgrpo.training.kinds import grpo, sft
from jgrpo.training.process import prepared
from jgrpo.training.setup.model import on_devices
from jgrpo.training.weights.origins import origin_of
from jgrpo.workdir.folder import is_workdir
from jgrpo.workdir.kept import Step
from jgrpo.workdir.lines import read_metrics

Result = TypeVar("Result")
Keys: TypeAlias = Mapping[str, Any] | ConfigDict

_KERNEL_CHECK_LENGTH = 512  # The pack length at which `load` checks the attention kernel.


@dataclasses.dataclass(frozen=True)
class Run:
    """The result of `fit`: the run's folder, the trained policy and the metrics of each step."""

    workdir: Path
    policy: Policy
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)  # The lines of metrics.jsonl.


def fit(
    model: str | Path | None = None,
    data: Any = None,
    reward: Any = None,
    *,
    workdir: str | Path,
    held_out: Any = None,
    callbacks: Any = None,
    preset: str | Path = "base",
    config: Keys | None = None,
    supervised: bool = False,
) -> Run:
    """Trains as `python -m jgrpo.train` does. An interrupt saves, and the same call resumes.

    Args:
      model: A hub id or a folder.
      data: A list of dicts, a `datasets.Dataset`, or whatever else `data.train` takes.
      reward: A function with TRL's signature, a list of them, or a verifier's name. Without one,
        each row's answer decides its verifier.
      workdir: The folder for the run's checkpoints, metrics and export.
      held_out: Problems to evaluate on, given like `data`.
      callbacks: A function or a list of them, called after each step and each evaluation.
      preset: A preset's name or a config file, for the settings that are not given here.
      config: Other keys, dotted or nested, such as `{"num_steps": 20, "lora.rank": 16}`.
      supervised: Train on the replies in `data`, as `python -m jgrpo.sft` does.

    Raises:
      InputError: For a mistake in the settings, the data, the model or the reward.
      RunError: For an outside failure, such as a full disk. The run has saved what it could.
    """
    named = {"model.name": model, "data.train": data, "data.eval": held_out, "callbacks": callbacks}
    if isinstance(reward, str) and ":" not in reward:
        named |= {"reward.verifier": reward, "reward.function": ""}
    else:
        named |= {"reward.function": reward}
    named = {key: value for key, value in named.items() if value is not None}

    def train() -> Run:
        settings = _settings(str(preset), _flat(config), named)
        validate(settings, trainer="sft" if supervised else "train")
        folder = local_workdir(workdir, "workdir")
        with prepared(settings):
            snapshot = (sft if supervised else grpo).train(settings, folder)
            metrics = hosts.from_leader(lambda: list(read_metrics(folder)))
        return Run(folder, policy_of(settings, snapshot), metrics)

    return _without_frames(train, "the same call resumes from the last checkpoint")


def load(source: str | Path, *, step: Step = None, config: Keys | None = None) -> Policy:
    """Loads a policy from a model's files or from a run's checkpoint.

    Args:
      source: A hub id, a model's folder or a run's workdir. A policy from a workdir uses that
        run's chat template, system prompt, stop strings and tools.
      step: The step of the checkpoint to load, or "best". The default is the newest.
      config: Keys that affect a policy, such as `{"mesh.tensor": 2}` or `{"lora.adapter": ...}`.
    """

    def read() -> Policy:
        if not isinstance(source, str | Path):
            raise InputError(f"source must be a hub id or a folder, not {source!r:.100}")
        given, folder = _flat(config), Path(source).expanduser()
        to_config_dict(Config, given)  # Only to check the names and the values.
        if idle := sorted(given.keys() - (POLICY_KEYS - {"model.name"})):
            raise InputError(f"{idle[0]} has no effect on a policy that is loaded")
        workdir = folder if is_workdir(folder) else None
        given |= {} if workdir else {"model.name": source}
        with prepared(machine_config(given)):
            origin = origin_of(given, POLICY_KEYS, workdir, step)
            warn_of_idle_settings(origin.config)
            setup = hosts.together(lambda: origin.setup(jax.devices()))
            setup.refuse_jetons()
            setup = on_devices(origin.config, setup, _KERNEL_CHECK_LENGTH)
            return policy_of(origin.config, origin.load(setup))

    return _without_frames(read, "nothing was loaded")


def _flat(config: Keys | None) -> dict[str, Any]:
    if not isinstance(config, Mapping | ConfigDict | None):
        raise InputError(f"config must be a dict of keys and values, not {config!r:.100}")
    return flatten(config or {})


def _settings(preset: str, given: dict[str, Any], named: dict[str, Any]) -> Config:
    values = flatten(starting_point(preset))
    if given.keys() & {"num_steps", "num_epochs"}:  # Either key replaces the preset's length.
        values |= {"num_steps": None, "num_epochs": None}
    return make_config(values | given | named)


def _without_frames(work: Callable[[], Result], after_interrupt: str) -> Result:
    """Calls `work`, and raises its expected errors again without their tracebacks.

    A notebook keeps its last exception, whose frames would keep the weights and moments in memory.
    """
    error: BaseException
    try:
        return work()
    except REPORTED as caught:
        error = next(kind for kind in REPORTED if isinstance(caught, kind))(str(caught))
    except KeyboardInterrupt:
        error = KeyboardInterrupt(after_interrupt)
    finally:
        gc.collect()
    raise error
