"""Estimates each device's memory use from the compiler's analysis, without loading weights."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jgrpo.batching.packing import pack_shapes
from jgrpo.config.sections.update import TrainerConfig
from jgrpo.engines.native import decoding
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.gradient import Lesson, accumulator, score
from jgrpo.learner.optimizer import apply_gradient, state_shapes
from jgrpo.models.decoder import Params
from jgrpo.models.hf.weights import narrow_params, param_shapes
from jgrpo.models.layout import device_bytes
from jgrpo.models.lora import overlay
from jgrpo.ops.losses import Totals
from jgrpo.system import RunError
from jgrpo.system.errors import first_line
from jgrpo.system.runtime import is_out_of_memory
from jgrpo.training.setup.grpo import GrpoSetup

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_FUSED_CALLS = ("tpu_custom_call", "xla.gpu.triton", "triton_kernel_call")


class Program(NamedTuple):
    name: str
    extra: int  # Bytes beyond its arguments: code, temporaries, padding and new results.
    has_kernel: bool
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
    """Compiles a run's programs from the shapes and shardings of their arguments."""

    def __init__(self, setup: GrpoSetup, *, starts_from_adapter: bool = False) -> None:
        self._setup, self._layout = setup, setup.model.layout
        algorithm = setup.algorithm
        self._state = state_shapes(algorithm.optimizer, setup.trained_shapes, self._layout)
        self._params = overlay(setup.frozen_shapes, self._state.params)
        narrow = functools.partial(narrow_params, dtype=setup.model.dtype)
        self._narrow = self._layout.describe_params(jax.eval_shape(narrow, self._params))
        self._reference: Params = {}
        if algorithm.needs_reference and setup.lora:
            self._reference = self._params if starts_from_adapter else setup.frozen_shapes
        elif algorithm.needs_reference:
            self._reference = self._narrow
        self._teacher = param_shapes(setup.teacher, setup.teacher.dtype) if setup.teacher else {}
        shared = device_bytes(setup.frozen_shapes) * bool(self._reference)
        moments = "Adam's moments" if algorithm.optimizer.is_adamw else "optimizer state"
        self._resident = {
            "trained weights": device_bytes(self._state.params),
            moments: device_bytes(self._state.moments),
            "frozen weights": device_bytes(setup.frozen_shapes),
            "KL reference": device_bytes(self._reference) - shared,
        }
        if self._teacher:
            self._resident["teacher"] = device_bytes(self._teacher)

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
        programs = [
            _compile("gradient", accumulate, self._params, gradient, *batch),
            _compile(
                "optimizer", apply_gradient, optimizer, self._layout, self._state, gradient, 1.0
            ),
        ]
        if old or selects:
            programs += [_compile("old policy", score, setup.policy, self._params, packs)]
        if reference:
            whole = setup.policy.untruncated
            programs += [_compile("reference", score, whole, self._reference, packs)]
        if teacher := setup.teacher_policy:
            programs += [_compile("teacher", score, teacher, self._teacher, packs)]
        return Phase("update", self._resident | {"gradient": device_bytes(gradient)}, programs)

    def sampling(self, name: str, sampling: Sampling, *, is_async: bool = False) -> Phase:
        model, params = decoding.sampling_model(self._setup.model), self._narrow
        prompts, responses = decoding.cache_shapes(model, sampling)

        def integers(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.int32)

        def prefill(name: str, cache: list, length: int) -> Program:
            rows, _, places, _ = cache[0].keys.shape
            pack = pack_shapes(length=length, rows=1)
            return _compile(
                name, decoding.prefill, model, params, cache, pack, integers(rows, places)
            )

        key, slots = jax.eval_shape(jax.random.key, 0), decoding.idle_slots(sampling.slots)
        inputs = key, prompts, integers(sampling.prompt_rows), responses, slots, integers()
        programs = [
            prefill("prefill", prompts, sampling.prompt_pack_length),
            _compile("decode", decoding.decode, model, sampling, params, *inputs),
        ]
        if self._setup.tool_syntax or sampling.takes_options or is_async:
            programs += [prefill("continuation", responses, sampling.continuation_pack_length)]
        before = flatten_dict({"lm_head": self._params["embed_tokens"]} | self._params)
        copied = [x for path, x in flatten_dict(params).items() if x.dtype != before[path].dtype]
        arrays = {
            "bfloat16 weights": device_bytes(copied),
            "KV cache": device_bytes((prompts, responses)),
        }
        return Phase(name, self._resident | arrays, programs)
