"""The native engine: continuous batching, in which a finished response's slot is refilled."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np

from jgrpo.engines.endings import find_stop, text_of
from jgrpo.engines.native import cache, decoding, inputs
from jgrpo.engines.native.routes import RoutePages
from jgrpo.engines.native.scheduler import Draft, Scheduler
from jgrpo.engines.protocol import Options, Request, Response, Result
from jgrpo.engines.sampling import Sampling, recorded_choices
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import narrow_params
from jgrpo.models.kernel_check import with_checked_paging
from jgrpo.system import RunError, hosts, log, runtime

# One slot in this many may idle before a burst ends. The host's turn costs more with more slots.
_SLOTS_PER_IDLE = 64


class _NotFiniteError(RunError, FloatingPointError):
    pass


class NativeEngine:
    """Samples on the trainer's devices, in the caller's thread."""

    def __init__(self, model: Decoder, tokenizer: Tokenizer, *, stop: Sequence[str] = ()) -> None:
        self.model = decoding.sampling_model(with_checked_paging(model))
        self.tokenizer, self.stop = tokenizer, stop
        self.params: Params = {}
        self.version = 0

    def set_weights(self, params: Params, version: int) -> None:
        self.params, self.version = params, version

    def sampler(self, sampling: Sampling, seed: int) -> "NativeSampler":
        return NativeSampler(lambda: _Batch(self, sampling, jax.random.key(seed)))

    def take_metrics(self) -> dict[str, float]:
        return {}


class NativeSampler:
    """Keeps no state across a pause, which frees memory for the update and makes resumes exact."""

    def __init__(self, new_batch: Callable[[], "_Batch"]) -> None:
        self._new_batch = new_batch
        self._batch: _Batch | None = None
        self._is_compiled = self._has_preempted = False

    def submit(self, request: Request) -> None:
        self._batch = self._batch or self._new_batch()
        if not self._is_compiled:
            self._batch.precompile()
            self._is_compiled = True
        self._batch.add(request)

    def step(self) -> list[Result]:
        if not self._batch:
            return []
        results = self._batch.advance()
        if self._batch.scheduler.preemptions and not self._has_preempted:
            self._has_preempted = True
            log.info(
                "the KV cache is full (%s), so some responses wait and are prefilled again; a "
                "higher rollout.cache_gib or fewer rollout.slots would save that work",
                self._batch.cache_size,
            )
        return results

    def pause(self, *, finish: bool) -> list[Result]:
        batch, self._batch = self._batch, None
        if not batch:
            return []
        results = []
        if finish:
            batch.scheduler.keep_only_begun()
        while finish and (batch.scheduler.running or batch.scheduler.waiting):
            hosts.check()
            results += batch.advance()
        return results + batch.abort()


class _Batch:
    """The KV cache and the requests being sampled, from one pause to the next."""

    def __init__(self, engine: NativeEngine, sampling: Sampling, key: jax.Array) -> None:
        self._engine, self._model, self._sampling, self._key = engine, engine.model, sampling, key
        model, layout = engine.model, engine.model.layout
        self._params = narrow_params(engine.params, model.dtype)
        self._cache = cache.allocate(model, sampling)
        self._narrower = runtime.narrower_widths(
            sampling.slots, sampling.max_new_tokens, layout.mesh
        )
        self.scheduler = Scheduler(
            [cache.page_table(model, sampling) for _ in range(layout.replicas)],
            slots=sampling.slots // layout.replicas,
            burst=decoding.BURST,
            chunk=inputs.prefill_chunk(model),
        )
        self._routes = None
        if choices := recorded_choices(model, sampling):
            pages = cache.page_counts(model, sampling).full
            self._routes = RoutePages(layout.replicas, pages, (model.paging.page, *choices))
        self._groups: dict[int, list[Response]] = {}  # By request id, until the request ends.
        self._finished: list[Result] = []

    @property
    def cache_size(self) -> str:
        return cache.describe(self._model, self._sampling)

    def add(self, request: Request) -> None:
        if not 0 < len(request.prompt) <= self._sampling.max_prompt_tokens:
            raise ValueError(
                f"request {request.id} has {len(request.prompt)} tokens, "
                f"outside 1 to {self._sampling.max_prompt_tokens}"
            )
        self._groups[request.id] = list(request.responses)
        for index, response in enumerate(request.responses):
            if not response.is_finished:
                so_far = list(response.tokens), list(response.logprobs)
                experts = bytearray(response.experts if self._routes else b"")
                limit = self._options(request, index).max_new_tokens
                if len(response.tokens) >= limit:
                    raise ValueError(
                        f"request {request.id} has an unfinished response at its limit"
                    )
                self.scheduler.add(Draft(request, index, limit, *so_far, experts))
        self._collect(request.id)

    def precompile(self) -> None:
        """Compiles the programs that the first step may not need, so that no later step has to."""
        self._copy()
        for width in [self._sampling.slots, *self._narrower]:
            hosts.check()
            self._decode(inputs.idle_slots(self._model, self._sampling, width), min_active=1)

    def advance(self) -> list[Result]:
        """Starts waiting responses, decodes a burst, and returns the requests that are finished."""
        self._schedule()
        model, sampling, replicas = self._model, self._sampling, self.scheduler.replicas
        busy = len(self.scheduler.running)
        width = min(n for n in [self._sampling.slots, *self._narrower] if n >= busy)
        # The burst ends early once waiting responses could start, or else once fewer slots do.
        if self.scheduler.waiting:
            min_active = busy - (busy - 1) // _SLOTS_PER_IDLE
        else:
            min_active = 1 + max((n for n in self._narrower if n < busy), default=0)
        seated = [
            (slot, replica, draft)
            for number, replica in enumerate(replicas)
            for slot, draft in enumerate(replica.running, number * width // len(replicas))
        ]
        slots = inputs.idle_slots(model, sampling, width)
        for slot, replica, draft in seated:
            inputs.seat(slots, slot, draft, replica.table, sampling)
        tokens, logprobs, counts, experts = self._decode(slots, min_active)
        for slot, replica, draft in seated:
            count = counts[slot]
            draft.experts += b"" if experts is None else experts[slot, :count].tobytes()
            if self._extend(draft, tokens[slot, :count].tolist(), logprobs[slot, :count].tolist()):
                replica.stop(draft)
        finished, self._finished = self._finished, []
        return finished

    def abort(self) -> list[Result]:
        """Returns every remaining request, with the tokens that it has so far."""
        for draft in [*self.scheduler.running, *self.scheduler.waiting]:
            if draft.has_grown:
                self._record(draft, len(draft.tokens), "abort")
        return self._finished + [Result(*group) for group in self._groups.items()]

    def _schedule(self) -> None:
        """Lets the scheduler start responses, and fills the pages that they need."""
        work, replicas, prefilled = self.scheduler.schedule(), self.scheduler.replicas, []
        for rows in inputs.prefill_chunks(self._model, self._sampling, replicas):
            given = self._params, self._cache, rows
            self._cache, experts = decoding.prefill(self._model, self._sampling, *given)
            prefilled.append(experts)
        if any(copies for _, copies in work):
            self._copy()
        if self._routes:
            self._routes.follow(replicas, prefilled)

    def _copy(self) -> None:
        pairs = inputs.page_copies(self._sampling, self.scheduler.replicas)
        twinned = cache.twinned_layers(self._model, self._sampling)
        self._cache = decoding.copy(self._model, twinned, self._cache, *pairs)

    def _decode(self, slots: inputs.Slots, min_active: int) -> decoding.Burst:
        given = self._params, self._key, self._cache, slots, np.int32(min_active)
        self._cache, burst = decoding.decode(self._model, self._sampling, *given)
        return jax.tree.map(np.asarray, burst)

    def _extend(self, draft: Draft, tokens: list[int], logprobs: list[float]) -> bool:
        """Appends a burst to a response, and returns whether that finished it."""
        engine, request, checked = self._engine, draft.request, len(draft.tokens)
        draft.tokens += tokens
        draft.logprobs += logprobs
        strings = [*engine.stop, *self._options(request, draft.index).stop]
        turn_start = request.responses[draft.index].turn_start
        if stop := find_stop(engine.tokenizer, strings, draft.tokens, checked, turn_start):
            self._record(draft, stop, "stop")
        elif draft.tokens[-1] in self._sampling.eos_ids:
            self._record(draft, len(draft.tokens), "stop")
        elif len(draft.tokens) >= draft.limit:
            self._record(draft, len(draft.tokens), "length")
        else:
            return False
        self._collect(request.id)
        return True

    def _options(self, request: Request, index: int) -> Options:
        """The settings of the request's response `index`. Benchmarks override its length."""
        return request.options_or(self._sampling.distribution, self._sampling.max_new_tokens)

    def _record(
        self, draft: Draft, length: int, reason: Literal["stop", "length", "abort"]
    ) -> None:
        tokens, logprobs = draft.tokens[:length], draft.logprobs[:length]
        if not np.isfinite(logprobs).all():
            hint = "; it may overflow in float16, so set model.dtype=float32"
            raise _NotFiniteError(
                "the model's logits are not finite, so it cannot be sampled"
                + hint * (self._model.dtype == np.float16)
            )
        before = draft.request.responses[draft.index]
        versions = [*before.versions, *[self._engine.version] * (length - len(before.versions))]
        text = text_of(self._engine.tokenizer, tokens, self._sampling.eos_ids)
        response = Response(tokens, logprobs, reason, text, versions, before.replies)
        kept = len(draft.experts) // draft.position * (len(draft.request.prompt) - 1 + length)
        response = response._replace(experts=bytes(draft.experts[:kept]))
        self._groups[draft.request.id][draft.index] = response

    def _collect(self, number: int) -> None:
        if all(response.is_finished for response in self._groups[number]):
            self._finished.append(Result(number, self._groups.pop(number)))
