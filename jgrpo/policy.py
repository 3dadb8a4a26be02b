"""`Policy`: a loaded model that generates responses, computes logprobs and can be exported."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from jgrpo.batching.packing import Packs
from jgrpo.config.schema import KEYS, Config
from jgrpo.config.sections.outputs import ExportConfig
from jgrpo.data.accounting import Report
from jgrpo.data.problem import Problem, Prompt
from jgrpo.data.rows.messages import read_prompt
from jgrpo.data.rows.prompts import Encoder
from jgrpo.data.rows.style import Style
from jgrpo.engines.native.cache import with_budget
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Request, Response, complete
from jgrpo.engines.sampling import Sizer
from jgrpo.learner import gradient
from jgrpo.models.decoder import Params
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError, hosts, runtime
from jgrpo.training.engine_builder import make_sampler, make_tools, stop_strings
from jgrpo.training.setup.grpo import syntax_of
from jgrpo.training.setup.model import ModelSetup
from jgrpo.training.weights.snapshot import Snapshot, check_export

_REMEDY = "Try fewer new tokens, or load the policy with a lower rollout.cache_gib."


@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """The fields of a policy that are not arrays. `jax.jit` compares instances by identity."""

    config: Config
    setup: ModelSetup
    name: str
    style: Style


class Policy(struct.PyTreeNode):
    """A model with its weights, as a pytree for `jax.jit`. `replace(params=...)` swaps them."""

    params: Params  # The weights that training changes: with LoRA, only the adapters.
    _frozen: Params
    _static: _Static = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return f"<Policy from {self._static.name}{', with LoRA' * bool(self._static.setup.lora)}>"

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """The device mesh: `data`, `fsdp` and `tensor`. Pack rows are sharded on the first two."""
        return self._static.setup.model.layout.mesh

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> Any:
        """Returns the answer to a string, or a list of answers to several prompts. See `sample`."""
        groups = self.sample(
            self.encode([prompts] if isinstance(prompts, str) else prompts),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
        )
        answers = [response.answer for (response,) in groups]
        return answers[0] if isinstance(prompts, str) else answers

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Tokenizes strings or chats, applying the chat template and the system prompt."""
        named = {f"prompts[{i}]": prompt for i, prompt in enumerate(prompts)}
        if isinstance(prompts, str | dict) or any(isinstance(x, dict) for x in named.values()):
            raise InputError("give a list of prompts, each of them a text or a list of messages")
        style, tokenizer = self._static.style, self._static.setup.tokenizer
        problems = [
            Problem(read_prompt(prompt, name), {}, name, tools=style.catalogue.names)
            for name, prompt in named.items()
        ]
        encoded = Encoder(tokenizer, style, Report()).encode(problems) if problems else []
        if None in encoded:
            raise InputError(
                f"prompts[{encoded.index(None)}] is longer than the model's context of "
                f"{style.max_tokens} tokens"
            )
        return list(filter(None, encoded))

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        group_size: int = 1,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> list[list[Response]]:
        """Samples `group_size` responses to each tokenized prompt, running any tool calls.

        A response has `tokens`, `logprobs`, `text`, `finish_reason` and a `mask` of the tokens that
        the model sampled. The native engine is used, and the same `seed` gives the same responses.
        `max_new_tokens` defaults to `rollout.max_new_tokens`.
        """
        config, setup, style = self._static.config, self._static.setup, self._static.style
        new = config.rollout.max_new_tokens if max_new_tokens is None else max_new_tokens
        new, seed = _checked("rollout.max_new_tokens", new), _checked("seed", seed)
        size = _checked("rollout.group_size", group_size)
        distribution = _distribution("eval", temperature, top_p, top_k)
        if not (rows := _token_lists(prompts, setup.model.architecture.vocab_size)):
            return []
        runtime.make_room_for_programs()
        # Sizes are rounded up, so that calls with other prompts share their compiled programs.
        longest, room = max(map(len, rows)), setup.model.architecture.context_length - new
        width = max(longest, min(_power_of_two(max(longest, 64)), room))
        sizer = Sizer(config.rollout, setup.model, setup.tokenizer)
        sampling = sizer.sampling(width, _power_of_two(len(rows)), size, new, distribution)
        weights = self._snapshot.weights
        sampling = with_budget(setup.model, sampling, config.rollout.cache_gib, weights)

        syntax, names = syntax_of(style, setup.tokenizer), style.catalogue.names
        engine = NativeEngine(setup.model, setup.tokenizer, stop=stop_strings(config, syntax))
        engine.set_weights(weights, 0)
        requests = [Request(i, row, [Response()] * size, names) for i, row in enumerate(rows)]
        with runtime.explaining_memory(_REMEDY), contextlib.ExitStack() as resources:
            tools = make_tools(config, syntax, setup.tokenizer, resources)
            return complete(make_sampler(engine, tools, sampling, seed), requests)

    def logprobs(
        self, packs: Packs, *, temperature: float = 1.0, top_p: float = 1.0, top_k: int = 0
    ) -> Float[Array, "B T"]:
        """Returns the logprobs of `packs.targets`, 0 on padding. Works under `jit` and `grad`."""
        model, chunk = self._static.setup.model, self._static.setup.logit_chunk
        if len(packs.tokens) % (replicas := model.layout.replicas):
            raise InputError(f"on this mesh, pack with rows={replicas} or a multiple of it")
        if model.dtype == jnp.float16 and self._static.config.model.dtype == "auto":
            # A caller who has not asked for float16 does not scale the loss, as its gradient needs.
            model = model.clone(dtype=jnp.float32, attention_dtype=jnp.float32)
        scorer = gradient.PolicyModel(
            model, _distribution("rollout", temperature, top_p, top_k), chunk
        )
        return gradient.score(scorer, self._snapshot.weights, packs).logprobs

    def export(
        self,
        folder: str | Path,
        *,
        dtype: Literal["float32", "bfloat16", "float16"] = "float32",
        format: Literal["model", "adapter"] = "model",
    ) -> Path:
        """Writes a new Hugging Face folder: the whole model, or with LoRA the `adapter` alone."""
        settings = ExportConfig(_checked("export.dtype", dtype), _checked("export.format", format))
        target = Path(folder).expanduser()
        hosts.from_leader(lambda: check_export(self._static.setup, settings, target))
        self._snapshot.export(settings, target.resolve())
        return target

    @property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self._static.setup, self._static.name, self.params, self._frozen)


def policy_of(config: Config, snapshot: Snapshot) -> Policy:
    setup = snapshot.setup
    style = setup.style._replace(
        max_tokens=setup.model.architecture.context_length, overlong="drop"
    )
    return Policy(snapshot.trained, snapshot.frozen, _Static(config, setup, snapshot.name, style))


def _checked(key: str, value: Any) -> Any:
    """Validates an argument as the config key `key`. Errors use the argument's short name."""
    value = value.item() if isinstance(value, np.generic) else value
    return KEYS[key]._replace(path=key.rpartition(".")[2]).checked(value)


def _distribution(section: str, temperature: float, top_p: float, top_k: int) -> Distribution:
    given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    distribution = Distribution(**{k: _checked(f"{section}.{k}", v) for k, v in given.items()})
    if distribution.is_truncated and not distribution.temperature:
        raise InputError("top_p and top_k need a temperature above 0")
    return distribution


def _token_lists(prompts: Sequence[Sequence[int]], vocabulary: int) -> list[list[int]]:
    rows = [np.asarray(prompt) for prompt in prompts]
    for i, row in enumerate(rows):
        is_ids = row.ndim == 1 and row.size and np.issubdtype(row.dtype, np.integer)
        if not (is_ids and 0 <= row.min() <= row.max() < vocabulary):
            raise InputError(
                f"prompts[{i}] must be token ids from 0 to {vocabulary - 1}; encode gives a text's"
            )
    return [row.tolist() for row in rows]


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
