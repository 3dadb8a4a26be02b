"""Fitting a run to its devices' memory: the sizes that are unset, and the KV cache's budget."""

import dataclasses
import operator
from typing import Any, TypeVar

from jgrpo.config.keys import replace_keys
from jgrpo.config.schema import Config
from jgrpo.engines.native import cache
from jgrpo.engines.sampling import most_slots, round_up
from jgrpo.learner.sizing import fastest_sizes, usable
from jgrpo.models.layout import device_bytes
from jgrpo.system import hosts, log, runtime
from jgrpo.training.setup.grpo import RunSetup
from jgrpo.training.setup.residents import residents_of, samplings_of

AnySetup = TypeVar("AnySetup", bound=RunSetup)

SIZE_KEYS = "trainer.microbatch_size", "trainer.remat", "trainer.logit_chunk", "rollout.slots"


def fitted(
    config: Config, setup: AnySetup, *, trains: bool = True, capacity: int | None = None
) -> tuple[Config, AnySetup]:
    """Returns both with their sizes filled in. Every host must call this.

    `capacity` is each device's memory in bytes, and by default that of the devices at hand.
    """
    layout, residents = setup.model.layout, residents_of(config, setup)
    capacity = capacity or min(hosts.gather_over(layout.mesh, runtime.capacity()))
    held = sum(residents.sizes.values())

    others = held - device_bytes(residents.params) if trains else 0
    budget = config.rollout.cache_gib, residents.params, others, capacity
    slots = most_slots(config.rollout, layout)
    while True:
        samplings: dict[str, Any] = {
            name: cache.with_budget(
                setup.model,
                dataclasses.replace(x, slots=min(x.slots, round_up(slots, layout.replicas))),
                *budget,
            )
            for name, x in samplings_of(config, setup).items()
        }
        is_roomy = all(cache.serves_every_slot(setup.model, x) for x in samplings.values())
        if is_roomy or config.rollout.slots or slots < 2 * layout.replicas:
            break
        slots //= 2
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
    values = dict(zip(SIZE_KEYS, (*sizes, slots), strict=True))
    unset = [key for key in SIZE_KEYS if operator.attrgetter(key)(config) is None]
    if shown := [key for key in unset if samplings or key != "rollout.slots"]:
        log.info("sizes: %s", ", ".join(f"{key}={values[key]}" for key in shown))
    return replace_keys(config, values), dataclasses.replace(
        setup,
        model=setup.model.clone(remat=sizes.remat),
        microbatch_rows=sizes.microbatch_size * layout.replicas,
        logit_chunk=sizes.logit_chunk,
    )
