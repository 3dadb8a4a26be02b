"""Each device's memory use, by formula or by the compiler's analysis, without loading weights."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgrpo.batching.packing import Packs, pack_shapes
from jgrpo.config.sections.update import TrainerConfig
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.footprint import Footprint, Sizes
from jgrpo.learner.gradient import Lesson, PolicyModel, accumulator, score
from jgrpo.learner.optimizer import apply_gradient
from jgrpo.models.decoder import Params
from jgrpo.models.hf.weights import narrow_shapes, narrowed_bytes
from jgrpo.models.layout import device_bytes
from jgrpo.ops.losses import Totals
from jgrpo.system import RunError
from jgrpo.system.errors import first_line
from jgrpo.system.runtime import is_out_of_memory
from jgrpo.training.setup.grpo import GrpoSetup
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


def _compile(name: str, program: Any, *arguments: Any) -> Program:
    lowered = program.lower(*arguments)
    text = lowered.as_text()
    has_kernel = any(call in text for call in _FUSED_CALLS)
    given = device_bytes([x for x in jax.tree.leaves(arguments) if _is_placed(x)])
    try:
        sizes = lowered.compile().memory_analysis()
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
        self._setup, self._layout, self._compiles = setup, setup.model.layout, compiles
        self._state, self._params, self._reference, self._teacher, self._resident = residents
        self._sizes = Sizes(setup.microbatch_size, setup.model.remat, setup.logit_chunk)

    def _program(self, name: str, by_formula: int, program: Any, *arguments: Any) -> Program:
        return _compile(name, program, *arguments) if self._compiles else Program(name, by_formula)

    def _scoring(self, name: str, policy: PolicyModel, params: Params, packs: Packs) -> Program:
        size = Footprint(policy.model, params).scoring(self._sizes, self._setup.pack_length)
        return self._program(name, size, score, policy, params, packs)

    def update(self, trainer: TrainerConfig) -> Phase:
        setup, gradient = self._setup, self._state.params
        rows = setup.microbatch_rows
        packs = self._layout.describe(pack_shapes(length=setup.pack_length, rows=rows), "rows")
        old = None if trainer.is_on_policy else packs.sampler_logprobs
        reference = packs.sampler_logprobs if self._reference else None
        objective, optimizer = setup.algorithm.objective, setup.algorithm.optimizer
        selects = objective.top_entropy_fraction < 1
        selected = packs.sequences.update(dtype=bool) if selects else None
        lesson = Lesson(packs.sampler_logprobs, 1.0, 1.0) if setup.teacher else None
        batch = packs, old, reference, Totals(1.0, 1.0), selected, lesson
        accumulate = accumulator(setup.policy, objective)
        backward = Footprint(setup.model, self._params).gradient(self._sizes, setup.pack_length)
        largest = max(map(device_bytes, jax.tree.leaves(gradient)))
        step = apply_gradient, optimizer, self._layout, self._state, gradient, 1.0
        programs = [
            self._program("gradient", backward, accumulate, self._params, gradient, *batch),
            self._program("optimizer", largest, *step),
        ]
        if old or selects:
            programs += [self._scoring("old policy", setup.policy, self._params, packs)]
        if reference:
            whole = setup.policy.untruncated
            programs += [self._scoring("reference", whole, self._reference, packs)]
        if teacher := setup.teacher_policy:
            programs += [self._scoring("teacher", teacher, self._teacher, packs)]
        return Phase("update", self._resident | {"gradient": device_bytes(gradient)}, programs)

    def sampling(self, name: str, sampling: Sampling) -> Phase:
        model = decoding.sampling_model(self._setup.model)
        params, pools = narrow_shapes(model, self._params), cache.shapes(model, sampling)
        rows = decoding.idle_chunk(model, sampling)
        slots = decoding.idle_slots(model, sampling, sampling.slots)
        key = jax.eval_shape(jax.random.key, 0)
        prefill = decoding.prefill, model, sampling, params, pools, rows
        decode = decoding.decode, model, sampling, params, key, pools, slots, 1
        activations = Footprint(model, params).forward(model.paging.prefill * model.paging.page)
        # The TPU's paged kernel asks which chip it is lowered for, and there may be none attached.
        with jax.sharding.use_abstract_mesh(model.layout.mesh.abstract_mesh):
            programs = [
                self._program("prefill", activations, *prefill),
                self._program("decode", cache.logit_bytes(model, sampling), *decode),
            ]
        arrays = {
            f"{jnp.dtype(model.dtype)} weights": narrowed_bytes(model, self._params),
            "KV cache": device_bytes(pools),
        }
        return Phase(name, self._resident | arrays, programs)
