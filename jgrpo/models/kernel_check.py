"""Checking the fused attention kernels against XLA's path before a run relies on them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jgrpo.models.decoder import Decoder
from jgrpo.ops import attention
from jgrpo.ops.attention import Kernel, KeyValues, Lookup, Paging, Window, pack_attention
from jgrpo.system import hosts, log
from jgrpo.system.errors import first_line

DESCRIPTIONS = {"xla": "blockwise XLA", "tpu": "the fused TPU kernel", "cudnn": "cuDNN"}
_PAGED_DESCRIPTIONS = DESCRIPTIONS | {"tpu": "the TPU's ragged paged kernel"}
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 3e-2}


def _masks(length: int) -> Int[np.ndarray, "2 length"]:
    """Two test rows of `visible_until`: a padded pack, and short spans with some unseen keys."""
    index, span = np.arange(length), -(-length // 7)
    packed = np.where(index < span, 6 * span, (index // span + 1) * span)
    packed = np.where(index < 6 * span, packed, index + 1)
    spans = np.random.default_rng(0).choice([0, 1, 20], length, p=[0.8, 0.1, 0.1])
    return np.minimum([packed, index + spans], length).astype(np.int32)


@functools.partial(jax.jit, static_argnames=("model", "length"))
def _differences(model: Decoder, length: int) -> Array:
    arch = model.architecture
    shape = (2, min(2, arch.key_heads), arch.heads // arch.key_heads, length, arch.head_size)
    queries, cotangent, *pair = jax.random.normal(jax.random.key(0), (4, *shape))
    memory = KeyValues(*(x[:, :, 0].astype(model.attention_dtype) for x in pair))
    masks = jnp.asarray(_masks(length))
    # Positions that start again, as in a pack, and a window that hides a part of each span.
    positions = jnp.broadcast_to(jnp.arange(length) % -(-length // 3), masks.shape)
    window = Window.of(positions, -(-length // 10)) if arch.windowed_within(length) else None
    sinks = queries[0, :, :, 0, 0] if arch.has_sinks else None

    def both_passes(kernel: Kernel) -> list[Array]:
        results = []
        # Two calls, as any two layers make. With deterministic ops, XLA may compile only one.
        for until, own in (masks, None), (masks[::-1], window):
            attend = functools.partial(
                pack_attention, visible_until=until, window=own, sinks=sinks, kernel=kernel
            )
            result, pull_back = jax.vjp(attend, queries, memory)
            results += jax.tree.leaves((result, pull_back(cotangent)))
        return [x.astype(jnp.float32) for x in results]

    pairs = zip(both_passes(model.kernel), both_passes(Kernel("xla", 96)), strict=True)
    return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs])


@functools.partial(jax.jit, static_argnames="model")
def _paged_differences(model: Decoder) -> Array:
    """Compares a decoding step and a prefill, for rows of one page up to several tiles."""
    arch, page, tile = model.architecture, model.paging.page, model.paging.tile
    heads, size = arch.key_heads // model.layout.mesh.shape["tensor"], arch.head_size
    table = jax.random.permutation(jax.random.key(0), 12 * tile).reshape(4, -1)
    memory = KeyValues(*jax.random.normal(jax.random.key(1), (2, table.size, heads, page, size)))
    memory = memory._replace(keys=memory.keys + 6)  # High scores show a rounded logsumexp.
    filled = np.array([1, tile, tile + 1, 3 * tile]) * page

    def attend(paging: Paging, until: Int[np.ndarray, "4 Q"]) -> Array:
        sizes = {"pages": table.size, "heads": heads, "size": size}
        shapes = attention.pool_shapes(paging, **sizes, dtype=model.dtype)
        pages = jnp.arange(table.size)
        pool = attention.write_tokens(
            jax.tree.map(jnp.zeros_like, shapes), memory, pages, pages * 0
        )
        shape = 4, heads, arch.heads // arch.key_heads, until.shape[1], size
        ends = jnp.asarray(until)
        lookup = Lookup(table, jnp.zeros_like(ends), ends, jnp.zeros(4, jnp.int32))
        queries = jax.random.normal(jax.random.key(2), shape) + 1
        return attention.paged_attention(queries, pool, lookup, paging=paging).reshape(4, -1)

    cases = filled[:, None] - [[page - 1], [0], [1], [2]], filled[:, None] + np.arange(1 - page, 1)
    plain = model.paging._replace(kernel="xla")
    pairs = ((attend(model.paging, until), attend(plain, until)) for until in cases)
    # Each row is judged apart, since a long row's mean of many values is small.
    return jnp.stack([jnp.abs(a - b).max(axis=1) / jnp.abs(b).max(axis=1) for a, b in pairs])


def try_kernel(model: Decoder, length: int) -> tuple[bool, str]:
    """Returns whether the kernel's output and three gradients match XLA's, and a message."""
    return _try(lambda: _differences(model, length), model.attention_dtype)


def try_paging(model: Decoder) -> tuple[bool, str]:
    """Returns whether the sampler's kernel matches XLA's path, and a message."""
    return _try(lambda: _paged_differences(model), model.dtype)


def _try(differences: Callable[[], Array], dtype: DTypeLike) -> tuple[bool, str]:
    try:
        difference = np.max(np.asarray(differences()))
    except Exception as error:  # Pallas, Mosaic, cuDNN and the driver raise different types.
        cause = first_line(error)[:300]
        return False, f"it does not run ({type(error).__name__}: {cause})"
    agrees = bool(difference <= _TOLERANCES[jnp.dtype(dtype).name])
    return agrees, f"it differs from XLA's path by {difference:.1e} of the largest value"


class Verdict(NamedTuple):
    model: Decoder  # With XLA's path in the kernel's place, unless it agrees on every host.
    name: str  # Of the kernel that was asked for.
    agrees: bool = True
    details: str = ""  # Empty for XLA's path, which has nothing to be compared with.

    def __str__(self) -> str:
        return f"{self.name}; {self.details}" if self.details else self.name


def check_kernel(model: Decoder, length: int) -> Verdict:
    """Judges the update's kernel. Every host must call this."""
    name = DESCRIPTIONS[model.kernel.name]
    if model.kernel.name == "xla":
        return Verdict(model, name)
    return _verdict(model, name, try_kernel(model, length), kernel=Kernel("xla"))


def check_paging(model: Decoder) -> Verdict:
    """Like `check_kernel`, for the kernel that attends to the sampler's KV cache."""
    name = _PAGED_DESCRIPTIONS[model.paging.kernel]
    if model.paging.kernel == "xla":
        return Verdict(model, name)
    return _verdict(model, name, try_paging(model), paging=model.paging._replace(kernel="xla"))


def _verdict(model: Decoder, name: str, outcome: tuple[bool, str], **fallback: Any) -> Verdict:
    agrees, details = min(hosts.gather_over(model.layout.mesh, outcome))
    return Verdict(model if agrees else model.clone(**fallback), name, agrees, details)


def with_checked_kernel(model: Decoder, length: int) -> Decoder:
    """Returns the model that `check_kernel` leaves, and says in one line how it went."""
    return _logged("attention", check_kernel(model, length))


@functools.cache
def with_checked_paging(model: Decoder) -> Decoder:
    """The same for `check_paging`. It says nothing of XLA's path."""
    verdict = check_paging(model)
    return _logged("sampling attention", verdict) if verdict.details else model


def _logged(role: str, verdict: Verdict) -> Decoder:
    if verdict.agrees:
        log.info("%s: %s", role, str(verdict))
    else:
        cause = verdict.name, verdict.details
        log.warning("%s falls back to blockwise XLA from %s: %s", role, *cause)
    return verdict.model
