"""The arrays that stay on the devices throughout a run, and the samplers that share them."""

from typing import NamedTuple

from jgrpo.config.schema import Config
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.optimizer import TrainState, state_shapes
from jgrpo.models.decoder import Params
from jgrpo.models.hf.weights import narrow_shapes, param_shapes
from jgrpo.models.layout import device_bytes
from jgrpo.models.lora import overlay
from jgrpo.training.setup.grpo import GrpoSetup, RunSetup


class Residents(NamedTuple):
    """The shapes and shardings of those arrays. A tree is empty if the run does not have it."""

    state: TrainState
    params: Params  # The decoder's whole tree: the trained weights and the frozen ones.
    reference: Params
    teacher: Params
    sizes: dict[str, int]  # Bytes on each device, by a name for the user.


def residents_of(config: Config, setup: RunSetup) -> Residents:
    algorithm, frozen = setup.algorithm, setup.frozen_shapes
    state = state_shapes(algorithm.optimizer, setup.trained_shapes, setup.model.layout)
    params = overlay(frozen, state.params)
    reference: Params = {}
    if algorithm.needs_reference and setup.lora:
        reference = params if config.lora.adapter else frozen
    elif algorithm.needs_reference:
        reference = narrow_shapes(setup.model, params)
    teacher = param_shapes(setup.teacher, setup.teacher.dtype) if setup.teacher else {}
    moments = "Adam's moments" if algorithm.optimizer.is_adamw else "optimizer state"
    sizes = {
        "trained weights": device_bytes(state.params),
        moments: device_bytes(state.moments),
        "frozen weights": device_bytes(frozen),
        "KL reference": device_bytes(reference) - device_bytes(frozen) * bool(reference),
    }
    if teacher:
        sizes["teacher"] = device_bytes(teacher)
    return Residents(state, params, reference, teacher, sizes)


def samplings_of(config: Config, setup: RunSetup) -> dict[str, Sampling]:
    """The setup's fields for the samplers that have a KV cache on the trainer's devices."""
    training = setup.sampling if isinstance(setup, GrpoSetup) else None
    fields = {"sampling": training, "eval_sampling": setup.eval_sampling}
    return {name: x for name, x in fields.items() if x and config.rollout.engine == "native"}
