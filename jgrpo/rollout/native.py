"""The native engine: it seats requests in the sampler's slots, and refills them as they finish."""

import bisect
import collections
import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jgrpo import runtime
from jgrpo.data.packing import pack_prompts
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.tokenizer import Tokenizer
from jgrpo.models.weights import narrow_params
from jgrpo.rollout import decoding
from jgrpo.rollout.decoding import Sampling, Slots
from jgrpo.rollout.engine import Request, Response

_MIN_PREFILL_TOKENS = 256  # Smaller matrix products waste the hardware.


class NativeEngine:
    """Samples on the trainer's devices, in the caller's thread."""

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        mesh: Mesh,
        sampling: Sampling,
        *,
        stop: Sequence[str] = (),
        seed: int = 0,
    ) -> None:
        self.model, self.tokenizer, self.sampling, self.stop = model, tokenizer, sampling, stop
        self.sharding = runtime.replicated(mesh)
        self.key = jax.random.key(seed)
        self._params: Params = {}

    def set_weights(self, params: Params) -> None:
        self._params = params

    def generate(self, requests: Sequence[Request]) -> list[list[Response]]:
        # The cache and the narrowed weights live no longer than this, so the update has the room.
        batch = _Batch(self, narrow_params(self._params, self.model.dtype), requests)
        while batch.refill():
            batch.decode()
        size = self.sampling.group_size
        return [[batch.finished[r, i] for i in range(size)] for r in range(len(requests))]

    def find_stop(self, tokens: list[int], checked: int) -> int | None:
        """The length at which `tokens` first hold a stop string, if that is beyond `checked`."""

        def has_stop(length: int) -> bool:
            text = self.tokenizer.decode(tokens[start:length], special_tokens=True)
            return any(string in text for string in self.stop)

        if not self.stop:
            return None
        # A token has at least one byte, so a new match cannot start earlier than this.
        start = max(0, checked - max(len(string.encode()) for string in self.stop) - 1)
        if not has_stop(len(tokens)):
            return None
        return bisect.bisect_left(range(len(tokens)), True, lo=checked + 1, key=has_stop)


class _Batch:
    """The progress of one call to `generate`."""

    def __init__(self, engine: NativeEngine, params: Params, requests: Sequence[Request]) -> None:
        self._engine, self._params, self._requests = engine, params, requests
        sampling = self._sampling = engine.sampling
        for request in requests:
            if not 0 < len(request.prompt) <= sampling.max_prompt_tokens:
                raise ValueError(
                    f"request {request.id} has {len(request.prompt)} tokens, "
                    f"outside 1 to {sampling.max_prompt_tokens}"
                )
        self._prompts = decoding.empty_cache(
            engine.model, sampling.prompt_rows, sampling.max_prompt_tokens, engine.sharding
        )
        self._responses = decoding.empty_cache(
            engine.model, sampling.slots, sampling.max_new_tokens, engine.sharding
        )
        self._prompt_lengths = np.zeros(sampling.prompt_rows, np.int32)
        self._slots: Slots[np.ndarray] = Slots(
            active=np.zeros(sampling.slots, bool),
            seat=np.zeros(sampling.slots, np.int32),
            request_id=np.zeros(sampling.slots, np.uint32),
            token=np.zeros(sampling.slots, np.int32),
            generated=np.zeros(sampling.slots, np.int32),
        )

        self._waiting = collections.deque(range(len(requests)))  # Requests not yet prefilled.
        self._ready: collections.deque[int] = collections.deque()  # Seats that wait for a slot.
        self._request_in: dict[int, int] = {}  # By row of the prompt cache.
        self._unfinished: collections.Counter[int] = collections.Counter()  # By row.
        self._drawn: dict[int, tuple[list[int], list[float]]] = {}  # By slot.
        self.finished: dict[tuple[int, int], Response] = {}  # By request and index in its group.

    def refill(self) -> bool:
        """Starts a response in each idle slot, while there are any to start. False when done."""
        slots = self._slots
        for slot in np.flatnonzero(~slots.active).tolist():
            if not self._ready:
                self._prefill()
            if not self._ready:
                break
            seat = self._ready.popleft()
            request = self._requests[self._request_in[seat // self._sampling.group_size]]
            slots.active[slot], slots.seat[slot], slots.generated[slot] = True, seat, 0
            slots.request_id[slot], slots.token[slot] = request.id, request.prompt[-1]
            self._drawn[slot] = [], []
        return bool(self._drawn)

    def _prefill(self) -> None:
        """Caches as many waiting prompts as fit in one pack and in the free rows."""
        sampling, size = self._sampling, self._sampling.group_size
        free = [row for row in range(sampling.prompt_rows) if not self._unfinished[row]]
        if not free or not self._waiting:
            return
        waiting = (self._requests[i].prompt for i in itertools.islice(self._waiting, len(free)))
        length = max(_MIN_PREFILL_TOKENS, sampling.max_prompt_tokens)
        pack, places = pack_prompts(waiting, length=length)
        sources = np.full((sampling.prompt_rows, sampling.max_prompt_tokens), -1, np.int32)
        for row, indices in zip(free, places, strict=False):
            sources[row, : len(indices)] = indices
            self._request_in[row], self._prompt_lengths[row] = self._waiting.popleft(), len(indices)
            self._unfinished[row] = size
            self._ready += range(row * size, (row + 1) * size)
        self._prompts = decoding.prefill(
            self._engine.model, self._params, self._prompts, pack, sources
        )

    def decode(self) -> None:
        """Samples a burst, which ends at the first free slot if anything waits for one."""
        engine, before = self._engine, self._slots.generated
        self._responses, slots, burst = decoding.decode(
            engine.model,
            self._sampling,
            self._params,
            engine.key,
            self._prompts,
            self._prompt_lengths,
            self._responses,
            self._slots,
            np.int32(len(self._drawn) if self._ready or self._waiting else 1),
        )
        self._slots, burst = jax.tree.map(np.array, (slots, burst))
        for slot, (tokens, logprobs) in list(self._drawn.items()):
            count = self._slots.generated[slot] - before[slot]
            tokens += burst.tokens[slot, :count].tolist()
            logprobs += burst.logprobs[slot, :count].tolist()
            if stop := engine.find_stop(tokens, checked=int(before[slot])):
                self._finish(slot, stop, "stop")
            elif not self._slots.active[slot]:
                ended = tokens[-1] in self._sampling.eos_ids
                self._finish(slot, len(tokens), "stop" if ended else "length")

    def _finish(self, slot: int, length: int, reason: Literal["stop", "length"]) -> None:
        tokens, logprobs = self._drawn.pop(slot)
        del tokens[length:], logprobs[length:]
        if not np.isfinite(logprobs).all():
            raise FloatingPointError("the model's logits are not finite, so it cannot be sampled")
        row, index = divmod(int(self._slots.seat[slot]), self._sampling.group_size)
        ended = tokens[-1] in self._sampling.eos_ids
        text = self._engine.tokenizer.decode(tokens[:-1] if ended else tokens)
        self.finished[self._request_in[row], index] = Response(tokens, logprobs, reason, text)
        self._slots.active[slot] = False
        self._unfinished[row] -= 1
