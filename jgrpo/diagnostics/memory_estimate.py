"""Each device's memory use, by formula or by the compiler's analysis, without loading weights."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgrpo.config.sections.update import TrainerConfig
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.footprint import Footprint, Sizes
from jgrpo.models.hf.weights import narrow_shapes, narrowed_bytes
from jgrpo.models.layout import device_bytes
from jgrpo.system import RunError
from jgrpo.system.errors import first_line
from jgrpo.system.runtime import is_out_of_memory
from jgrpo.training.setup.grpo import GrpoSetup
from jgrpo.training.setup.programs import Call, sampling_calls, update_calls
from jgrpo.training.setup.residents import Residents

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_FUSED_CALLS = ("tpu_custom_call", "__cudnn$fmha")


class Program(NamedTuple):
    name: str
    extra: int  # Bytes beyond its arguments: code, temporaries, padding and new results.
    has_kernel: bool = False
    was_refused: bool = False  # Too large to compile. `extra` then comes from the error message.


class Phase(NamedTuple):
    """The bytes on each device during the update or sampling. Its programs run one at a time."""

    name: str
    arrays: dict[str, int]
    programs: list[Program]

    @property
    def peak(self) -> int:
        return sum(self.arrays.values()) + max(program.extra for program in self.programs)


def _compile(call: Call) -> Program:
    name, arguments, lowered = call.name, call.arguments, call.lower()
    text = lowered.as_text()
    has_kernel = any(call in text for call in _FUSED_CALLS)
    given = device_bytes([x for x in jax.tree.leaves(arguments) if _is_placed(x)])
    try:
        sizes: Any = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error) or re.search(r"(?i)space (vmem|smem)", str(error)):
            cause = first_line(error)
            hint = "; try --config.model.attention=xla" * has_kernel
            raise RunError(f"the {name} program does not compile: {cause}{hint}") from error
        return Program(name, max(0, _bytes_in_message(str(error)) - given), has_kernel, True)
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    padding = max(0, sizes.argument_size_in_bytes - given)
    extra = padding + sizes.generated_code_size_in_bytes + sizes.temp_size_in_bytes + results
    return Program(name, extra, has_kernel)


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None


def _bytes_in_message(message: str) -> int:
    if match := re.search(r"([\d.]+)([KMGT])\b", message):
        return int(float(match[1]) * _UNITS[match[2]])
    return int(match[1]) if (match := re.search(r"size=(\d+)", message)) else 0


class Estimator:
    """Sizes a run's programs from the shapes and shardings of their arguments."""

    def __init__(self, setup: GrpoSetup, residents: Residents, *, compiles: bool) -> None:
        self._setup, self._compiles = setup, compiles
        self._residents, self._params = residents, residents.params
        self._sizes = Sizes(setup.microbatch_size, setup.model.remat, setup.logit_chunk)

    def _program(self, call: Call, by_formula: int) -> Program:
        return _compile(call) if self._compiles else Program(call.name, by_formula)

    def update(self, trainer: TrainerConfig) -> Phase:
        setup, gradient, lanes = self._setup, self._residents.state.params, trainer.lanes or 1
        programs = []
        for call in update_calls(setup, self._residents, trainer):
            if call.name == "gradient":
                size = Footprint(setup.model, self._params).gradient(self._sizes, setup.pack_length)
            elif call.name == "optimizer":
                size = max(map(device_bytes, jax.tree.leaves(gradient)))
            else:
                policy, params, _ = call.arguments
                size = Footprint(policy.model, params).scoring(self._sizes, setup.pack_length)
            programs.append(self._program(call, size))
        programs[0] = programs[0]._replace(extra=lanes * programs[0].extra)
        arrays = self._residents.sizes | {"gradient": lanes * device_bytes(gradient)}
        return Phase("update", arrays, programs)

    def sampling(self, name: str, sampling: Sampling) -> Phase:
        model = decoding.sampling_model(self._setup.model)
        decode, prefill = sampling_calls(model, sampling, self._params)
        tokens = model.paging.prefill * model.paging.page
        activations = Footprint(model, narrow_shapes(model, self._params)).forward(tokens)
        # The TPU's paged kernel asks which chip it is lowered for, and there may be none attached.
        with jax.sharding.use_abstract_mesh(model.layout.mesh.abstract_mesh):
            programs = [
                self._program(prefill, activations),
                self._program(decode, cache.logit_bytes(model, sampling)),
            ]
        arrays = {
            f"{jnp.dtype(model.dtype)} weights": narrowed_bytes(model, self._params),
            "KV cache": device_bytes(cache.shapes(model, sampling)),
        }
        return Phase(name, self._residents.sizes | arrays, programs)
