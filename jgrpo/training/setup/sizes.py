"""Fitting a run to its devices' memory: the sizes that are unset, and the KV cache's budget."""

import dataclasses
import operator
from typing import Any, TypeVar

from jgrpo.config.keys import replace_keys
from jgrpo.config.schema import Config
from jgrpo.engines.native import cache
from jgrpo.engines.sampling import Sampling, most_slots, round_up
from jgrpo.learner.footprint import Sizes
from jgrpo.learner.sizing import fastest_sizes, usable
from jgrpo.models.decoder import Params
from jgrpo.models.layout import device_bytes
from jgrpo.system import log, runtime
from jgrpo.training.setup.grpo import RunSetup
from jgrpo.training.setup.residents import residents_of, samplings_of

AnySetup = TypeVar("AnySetup", bound=RunSetup)

_KEYS = *(f"trainer.{name}" for name in Sizes._fields), "rollout.slots"


def unset_sizes(config: Config) -> list[str]:
    """The keys whose values are left to `fitted`."""
    return [key for key in _KEYS if operator.attrgetter(key)(config) is None]


def fitted(
    config: Config, setup: AnySetup, *, trains: bool = True, capacity: int | None = None
) -> tuple[Config, AnySetup]:
    """Returns both with their sizes filled in. Every host must call this.

    `capacity` is each device's memory in bytes, and by default that of the devices at hand.
    """
    layout, residents = setup.model.layout, residents_of(config, setup)
    capacity = capacity or runtime.least_capacity(layout.mesh)
    held = sum(residents.sizes.values())

    others = held - device_bytes(residents.params) if trains else 0
    slots, samplings = _fitted_samplings(config, setup, residents.params, others, capacity)
    setup = dataclasses.replace(setup, **samplings)
    if not trains:
        return config, setup

    sizes, _ = fastest_sizes(
        setup.model,
        residents.params,
        config.trainer,
        length=setup.pack_length,
        packs=setup.update_tokens / 2 / setup.pack_length / layout.replicas,  # Most are shorter.
        room=usable(setup.model, capacity) - held - device_bytes(residents.state.params),
    )
    values = dict(zip(_KEYS, (*sizes, slots), strict=True))
    if shown := [key for key in unset_sizes(config) if samplings or key != "rollout.slots"]:
        log.info("sizes: %s", ", ".join(f"{key}={values[key]}" for key in shown))
    return replace_keys(config, values), dataclasses.replace(
        setup,
        model=setup.model.clone(remat=sizes.remat),
        microbatch_size=sizes.microbatch_size,
        logit_chunk=sizes.logit_chunk,
    )


def _fitted_samplings(
    config: Config, setup: RunSetup, params: Params, others: int, capacity: int
) -> tuple[int, dict[str, Any]]:
    """Returns `rollout.slots`, halved if unset until each cache serves them, and the samplers."""
    model, replicas = setup.model, setup.model.layout.replicas

    def within(sampling: Sampling, slots: int) -> Sampling:
        fewer = dataclasses.replace(sampling, slots=min(sampling.slots, round_up(slots, replicas)))
        return cache.with_budget(model, fewer, config.rollout.cache_gib, params, others, capacity)

    slots = most_slots(config.rollout, model.layout)
    while True:
        samplings = {name: within(x, slots) for name, x in samplings_of(config, setup).items()}
        is_roomy = all(cache.serves_every_slot(model, x) for x in samplings.values())
        if is_roomy or config.rollout.slots or slots < 2 * replicas:
            return slots, samplings
        slots //= 2
