"""What `python -m jgrpo.plan` prints: each phase's memory and least time, and whether it fits."""

import dataclasses
from collections.abc import Iterator

from jgrpo.config.idle import warn_of_idle_settings
from jgrpo.config.schema import Config
from jgrpo.diagnostics.least_time import sampling_seconds, update_seconds
from jgrpo.diagnostics.memory_estimate import Estimator, Phase
from jgrpo.diagnostics.topology import local_hardware, named_hardware
from jgrpo.models.chips import Chip, chip_of
from jgrpo.models.kernel_check import DESCRIPTIONS, with_checked_kernel, with_checked_paging
from jgrpo.system import hosts, log
from jgrpo.training.setup.grpo import GrpoSetup, make_setup
from jgrpo.training.setup.model import describe_model
from jgrpo.training.setup.out_of_memory import advice
from jgrpo.training.setup.residents import residents_of
from jgrpo.training.setup.sizes import fitted


def show_memory_plan(config: Config, topology: str | None) -> bool:
    """Prints the tables for `topology`, or for the local devices. Returns whether the run fits."""
    hardware = local_hardware() if topology is None else named_hardware(topology)
    warn_of_idle_settings(config)
    setup = hosts.together(lambda: make_setup(config, hardware.devices))
    log.info("%s", describe_model(config, setup))
    config, setup = fitted(config, setup, capacity=hardware.capacity)
    sampling = setup.sampling
    if hardware.is_real:
        model = with_checked_kernel(setup.model, setup.pack_length)
        model = with_checked_paging(model) if config.rollout.engine == "native" else model
        setup = dataclasses.replace(setup, model=model)
    else:
        log.info("attention: %s", DESCRIPTIONS[setup.model.kernel.name])
    sampler = (
        f"{sampling.slots} slots" if config.rollout.engine == "native" else "vLLM, not counted,"
    )
    log.info(
        "packs of %d tokens; %s for prompts of up to %d tokens and responses of %d",
        *(setup.pack_length, sampler, setup.longest_prompt, sampling.max_new_tokens),
    )
    if compiles := not setup.model.layout.absent:
        log.info("compiling, which can take minutes for a large model")

    too_large, chip = set(), chip_of(setup.model.layout.device)
    for phase in phases(config, setup, compiles=compiles):
        fits = phase.peak <= hardware.capacity and not any(p.was_refused for p in phase.programs)
        log.info("\n%s", _table(phase, hardware.capacity, fits))
        if chip:
            seconds = _least_seconds(chip, config, setup, phase.name)
            log.info("  %-28s%8.3f  with the longest sequences", "least time, in seconds", seconds)
        if not fits:
            too_large |= {"the update" if phase.name == "update" else "sampling", "the weights"}
    log.info(
        "\nThese are estimates. The programs' memory comes from %s.",
        "the compiler" if compiles else "formulas",
    )
    if chip:
        log.info(
            "The times assume all of the maker's %d GB/s and %.0f TFLOP/s, and no communication; "
            "a run takes several times as long.",
            *(chip.gigabytes_per_second, chip.peak(setup.model.dtype) / 1e12),
        )
    if too_large:
        log.info("\nThe run does not fit.\n%s", advice(config, setup, *too_large))
    else:
        log.info("\nThe run fits.")
    return not too_large


def phases(config: Config, setup: GrpoSetup, *, compiles: bool = True) -> Iterator[Phase]:
    """Yields the estimate of each phase, working it out only when it is requested."""
    estimator = Estimator(setup, residents_of(config, setup), compiles=compiles)
    yield estimator.update(config.trainer)
    if config.rollout.engine == "native":
        yield estimator.sampling("sampling", setup.sampling)
        if setup.eval_sampling:
            yield estimator.sampling("evaluation", setup.eval_sampling)


def _least_seconds(chip: Chip, config: Config, setup: GrpoSetup, phase: str) -> float:
    model, step = setup.model, {"prompts": config.rollout.prompts_per_step}
    if phase == "evaluation" and setup.eval_sampling:
        held_out = {"prompts": len(setup.held_out), "length": setup.held_out.longest}
        return sampling_seconds(chip, model, setup.eval_sampling, **held_out)
    step["length"] = setup.longest_prompt
    if phase == "sampling":
        return sampling_seconds(chip, model, setup.sampling, **step)
    one_pass = update_seconds(chip, model, setup.trained_shapes, setup.sampling, **step)
    return config.trainer.epochs * one_pass


def _table(phase: Phase, capacity: int, fits: bool) -> str:
    rows = [(name, size, "") for name, size in phase.arrays.items() if size]
    for name, extra, has_kernel, was_refused in phase.programs:
        notes = ["with the fused kernel"] * has_kernel + ["too large to compile"] * was_refused
        rows.append((f"{name} program", extra, ", ".join(notes)))
    verdict = f"of {capacity / 2**30:.2f}: {'fits' if fits else 'DOES NOT FIT'}"
    rows.append(("peak, one program at a time", phase.peak, verdict))
    lines = (f"  {name:<28}{size / 2**30:8.2f}  {note}".rstrip() for name, size, note in rows)
    return "\n".join([f"{phase.name}, in GiB on each device", *lines])
