"""Advice for a run that does not fit in memory, and an early check for runs on a CPU."""

from collections.abc import Iterator

import psutil

from jgrpo.config.schema import Config
from jgrpo.engines.native import cache
from jgrpo.models.devices import possible_shapes
from jgrpo.models.layout import device_bytes
from jgrpo.system import InputError
from jgrpo.training.setup.grpo import GrpoSetup, RunSetup
from jgrpo.training.setup.residents import samplings_of


def advice(config: Config, setup: RunSetup, *phases: str) -> str:
    """Lists the changes that would save memory in these phases, or in all, the harmless first."""
    remedies = {"the update": _for_update, "sampling": _for_sampling, "the weights": _for_weights}
    if not samplings_of(config, setup):
        del remedies["sampling"]
    lines = []
    for phase, changes in remedies.items():
        if phase in phases or not phases:
            lines += [f"To save memory in {phase}:", *(f"  {x}" for x in changes(config, setup))]
    return "\n".join(lines)


def _for_update(config: Config, setup: RunSetup) -> Iterator[str]:
    mesh, length = setup.model.layout.mesh, setup.pack_length
    if not setup.model.remat:
        yield "--config.trainer.remat, which recomputes each layer"
    if (config.trainer.lanes or 1) > 1:
        yield "--config.trainer.lanes=1"
    if (size := setup.microbatch_size) > 1:
        yield f"a lower --config.trainer.microbatch_size than {size}"
    if isinstance(setup, GrpoSetup):
        if length > (shortest := setup.longest_prompt + config.rollout.max_new_tokens - 1):
            yield f"a lower --config.trainer.pack_length than {length}, down to {shortest}"
    elif config.trainer.pack_length:
        yield f"a lower --config.trainer.pack_length than {length}"
    if setup.logit_chunk > 64:
        yield f"a lower --config.trainer.logit_chunk than {setup.logit_chunk}"
    shapes = possible_shapes(mesh.size, setup.model.architecture)
    if wider := [shape.tensor for shape in shapes if shape.tensor > mesh.shape["tensor"]]:
        yield f"--config.mesh.tensor={min(wider)}, which divides each pack"
    yield f"a lower {setup.length_keys}"


def _for_sampling(config: Config, setup: RunSetup) -> Iterator[str]:
    samplings = samplings_of(config, setup).values()
    size = max(device_bytes(cache.shapes(setup.model, sampling)) for sampling in samplings)
    yield f"a lower --config.rollout.cache_gib than {size / 2**30:.3g}, the KV cache's size"
    if (slots := max(sampling.slots for sampling in samplings)) > setup.model.layout.replicas:
        yield f"a lower --config.rollout.slots than {slots}"
    yield f"a lower {setup.length_keys}"
    if config.eval.max_new_tokens:
        yield "a lower --config.eval.max_new_tokens"


def _for_weights(config: Config, setup: RunSetup) -> Iterator[str]:
    if config.starts_vllm:
        yield "a lower --config.vllm.gpu_memory_utilization, if vLLM shares the GPU"
    if (copies := setup.model.layout.mesh.shape["data"]) > 1:
        yield f"a lower --config.mesh.data than {copies}, which copies them"
    if not setup.lora:
        yield "--config.lora.rank=16, which takes about 2 bytes a parameter, not 16"
    elif setup.lora.base_dtype == "float32":
        yield "--config.lora.base_dtype=bfloat16"
    if config.optimizer.kind == "adamw" and not setup.lora:
        yield "--config.optimizer.kind=adafactor in a new run, which saves 8 bytes a parameter"
    if config.loss.kl_coef and not setup.lora:
        yield "--config.loss.kl_coef=0, which needs no reference"
    if setup.teacher:
        yield "a smaller --config.teacher.name"
    yield "more devices, or a smaller model"


def check_capacity(config: Config, setup: RunSetup, remedy: str) -> None:
    """Refuses a CPU run that cannot fit, since a host would swap where an accelerator raises.

    The estimate is a lower bound that needs no compiling. `python -m jgrpo.plan` gives a full one.
    """
    layout, architecture = setup.model.layout, setup.model.architecture
    if layout.device.platform != "cpu":
        return
    # The backward pass needs each layer's float32 input, and some layer's MLP activations.
    kept = 1 if setup.model.remat else architecture.layers
    mlps = int(kept * architecture.mean_mlp_size)
    per_token = 4 * (architecture.layers * architecture.hidden_size + mlps)
    tokens = setup.microbatch_size * setup.pack_length
    needs = {
        f"a micro-batch of {tokens:,} tokens": tokens * per_token // layout.mesh.shape["tensor"]
    }
    for sampling in samplings_of(config, setup).values():
        name = f"a KV cache for responses of {sampling.max_new_tokens:,} tokens"
        needs[name] = device_bytes(cache.shapes(setup.model, sampling))
    memory = psutil.virtual_memory().total
    for name, size in needs.items():
        if size > memory:
            raise InputError(
                f"{name} needs over {size / 2**30:,.1f} GiB, and this machine has "
                f"{memory / 2**30:,.1f}\n{remedy}"
            )
