"""vLLM as a function of fixed shapes, for use inside `jax.jit` and `jax.lax.scan`."""

import contextlib
import dataclasses
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jgrpo.config.keys import flatten
from jgrpo.config.schema import make_config
from jgrpo.config.sections.rollout import RolloutConfig
from jgrpo.config.validation import validate_sampling
from jgrpo.engines.protocol import Request, Response
from jgrpo.engines.sampling import distribution_of
from jgrpo.engines.vllm.completions import Completer
from jgrpo.engines.vllm.fleet import Fleet
from jgrpo.engines.vllm.requirements import Requirements
from jgrpo.engines.vllm.server import Server
from jgrpo.engines.vllm.sync_folder import SyncFolder
from jgrpo.models.architecture import Architecture, read_architecture
from jgrpo.models.hf.experts import for_vllm, is_stack, published_shapes
from jgrpo.models.hf.hub import model_folder
from jgrpo.models.hf.names import file_naming
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import float32_shapes
from jgrpo.system import InputError, RunError

__all__ = ["Generation", "connect"]


class Generation(NamedTuple):
    """`G` responses to each of `B` prompts, padded with zeros to `N` tokens."""

    tokens: Int[Array, "B G N"]  # With the EOS, or the token that completed a stop string.
    logprobs: Float[Array, "B G N"]  # After temperature, top-k and top-p.
    mask: Bool[Array, "B G N"]
    truncated: Bool[Array, "B G"]


@contextlib.contextmanager
def connect(
    model: str | os.PathLike,
    urls: str | Sequence[str],
    *,
    group_size: int,
    max_prompt_tokens: int,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: str | Sequence[str] = (),
    sync_dir: str | os.PathLike = "",
    timeout: float = 1800.0,
    patience: float = 300.0,
) -> Iterator[Callable[..., Generation]]:
    """Connects to running vLLM servers, and yields `generate(params, key, prompts, lengths)`.

    `generate` sends `params` to the servers and samples from them, in an ordered host callback.
    `params` holds the model's tensors under Hugging Face's names, flat or nested; with None, the
    servers keep the weights of the last call. `prompts` is `[B, P]`, padded on the right.

    The arguments mean the same as the config keys of those names. `sync_dir` defaults to the
    system's temporary folder.
    """
    values = {
        "model": {"name": model},
        "data": {"max_prompt_tokens": max_prompt_tokens},
        "rollout": {"group_size": group_size, "max_new_tokens": max_new_tokens, "stop": stop}
        | {"temperature": temperature, "top_p": top_p, "top_k": top_k},
        "vllm": {"urls": urls, "sync_dir": sync_dir, "timeout": timeout, "patience": patience},
    }
    config = make_config(values)
    validate_sampling(config)
    if not config.vllm.urls or jax.process_count() > 1:
        raise InputError("connect needs the URL of a running server, and works in one process")
    folder = model_folder(config.model.name)
    required = Requirements(
        model=config.model.name,
        architecture=read_architecture(folder),
        tokenizer=Tokenizer(folder),
        context=max_prompt_tokens + max_new_tokens,
        distribution=distribution_of(config.rollout),
        dtype="auto",
    )
    sync_folder = SyncFolder(Path(sync_dir or tempfile.gettempdir()), secrets.token_hex(6))
    servers = [Server(url, timeout) for url in config.vllm.urls]
    with (
        sync_folder.opened(),
        Fleet(config.vllm, servers, required, sync_folder, drains=True).connected() as fleet,
    ):
        generator = _Generator(config.rollout, max_prompt_tokens, required, fleet)
        try:
            yield generator.generate
            jax.effects_barrier()  # Calls are dispatched ahead, and may still need the servers.
        finally:
            generator.is_closed = True


def _by_name(params: Mapping[str, Any], architecture: Architecture) -> dict[tuple[str, ...], Any]:
    """The text model's tensors, by their published names, split. `params` may lack their prefix."""
    flat = flatten(params)
    given, published = (file_naming(architecture.has_vision_tower, names) for names in (flat, ()))
    if given.of(("embed_tokens", "weight")) in flat:
        flat = {name: x for name, x in flat.items() if given.is_text(name)}
    return {tuple(published.of(given.path_of(name)).split(".")): x for name, x in flat.items()}


@dataclasses.dataclass(eq=False)
class _Generator:
    rollout: RolloutConfig
    max_prompt_tokens: int
    required: Requirements
    fleet: Fleet
    version: int = -1
    is_closed: bool = False

    def generate(
        self,
        params: Mapping[str, Any] | None,
        key: PRNGKeyArray,
        prompts: Int[Array, "B P"],
        lengths: Int[Array, "B"],
    ) -> Generation:
        prompts, lengths = jnp.asarray(prompts), jnp.asarray(lengths)
        limit, rollout = self.max_prompt_tokens, self.rollout
        are_integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (prompts, lengths))
        fit = prompts.ndim == 2 and prompts.shape[1] <= limit and lengths.shape == prompts.shape[:1]
        if not (are_integers and fit):
            raise InputError(
                f"prompts must be integers [B, up to {limit}] and lengths [B], not "
                f"{prompts.dtype}{list(prompts.shape)} and {lengths.dtype}{list(lengths.shape)}"
            )
        shape = len(prompts), rollout.group_size, rollout.max_new_tokens
        per_token = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.int32, np.float32, bool)]
        shapes: Any = (*per_token, jax.ShapeDtypeStruct(shape[:2], bool))
        if not isinstance(params, Mapping | None):
            raise InputError(f"params must be a dict or None, not a {type(params).__name__}")
        tensors = {} if params is None else self._checked(params)
        inputs = jax.lax.stop_gradient(
            (tensors, jax.random.bits(key, (2,), "uint32"), prompts, lengths)
        )
        return Generation(*io_callback(self._sample, shapes, *inputs, ordered=True))

    def _checked(self, params: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
        """Checks names and shapes first: a failed load kills vLLM, and a partial one is silent."""
        arch = self.required.architecture
        tensors, own = _by_name(params, arch), _by_name(float32_shapes(arch), arch)
        given, wanted = ({path: x.shape for path, x in t.items()} for t in (tensors, own))
        if not any(map(is_stack, given)):  # Any experts are as in a file, and not as in jgrpo.
            wanted = dict(published_shapes(own))
        for path in sorted(wanted.keys() | given.keys()):
            name, got, want = ".".join(path), given.get(path, "absent"), wanted.get(path, "absent")
            if got != want:
                raise InputError(f"{name} is {got} in params, and {want} in {self.required.model}")
        return tensors

    def _sample(self, *inputs: Any) -> tuple[np.ndarray, ...]:
        """Sends the weights and samples. This is the host callback, so it must not run JAX."""
        tensors, bits, prompts, lengths = jax.tree.map(np.asarray, inputs)
        fleet, rollout = self.fleet, self.rollout
        if self.is_closed:
            raise RunError("generate was called after its `with` block had ended")
        if not ((lengths > 0) & (lengths <= prompts.shape[1])).all():
            raise InputError(f"lengths must be from 1 to {prompts.shape[1]}, unlike {lengths}")
        if tensors:
            self.version += 1
            named = {".".join(path): x for path, x in for_vllm(tensors, fleet.dtype)}
            fleet.sync_folder.add(self.version, named, fleet.dtype)
            fleet.send(self.version)
            fleet.is_starting = False
        elif self.version < 0:
            raise InputError("the first call of generate needs params")

        distribution, seed = self.required.distribution, int.from_bytes(bits.tobytes())
        completer = Completer(fleet, distribution, rollout.max_new_tokens, rollout.stop, seed)
        futures = [
            completer.submit(Request(i, prompt[:length], [Response()] * rollout.group_size))
            for i, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
        ]
        fleet.wait(lambda: all(future.done() for future in futures))

        shape = len(prompts), rollout.group_size, rollout.max_new_tokens
        tokens, logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        mask, truncated = np.zeros(shape, bool), np.zeros(shape[:2], bool)
        for i, responses, error in (future.result() for future in futures):
            if error:
                raise RunError(f"prompt {i} was refused by {error}")
            for j, response in enumerate(responses):
                at = i, j, slice(len(response.tokens))
                tokens[at], logprobs[at], mask[at] = response.tokens, response.logprobs, True
                truncated[i, j] = response.finish_reason == "length"
        return tokens, logprobs, mask, truncated
