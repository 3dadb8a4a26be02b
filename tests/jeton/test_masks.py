import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.protocol import Request, Response
from jgrpo.engines.sampling import Sampling, Span
from jgrpo.jeton import attention_mask
from jgrpo.jeton.masks import visible_until
from jgrpo.models import decoder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.ops.attention import pack_attention
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError
from tests import tiny

MODES = "span_only", "span_and_answer"


def sees(query, key, think_open, think_close, mode):
    if query <= think_close:
        return key <= query
    if think_open <= key <= think_close:
        return True
    return mode == "span_and_answer" and think_close < key <= query


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(10))
def test_the_dense_mask_equals_a_plain_loop(seed, mode):
    rng, size = np.random.default_rng(seed), 12
    lengths, (opens, closes) = rng.integers(0, size + 1, 40), rng.integers(-1, size + 2, (2, 40))
    build = jax.jit(attention_mask, static_argnums=(3, 4)) if seed % 2 else attention_mask
    mask = np.array(build(lengths, opens, closes, size, mode))
    assert (mask.shape, mask.dtype) == ((40, 1, size, size), np.float32)
    for b, length in enumerate(lengths):
        for query, key in np.ndindex(size, size):
            is_real = query < length and key < length
            is_seen = sees(query, key, opens[b], closes[b], mode) if is_real else query == key
            assert mask[b, 0, query, key] == (0 if is_seen else np.finfo(np.float32).min)


def test_mistakes():
    with pytest.raises(InputError, match="span_only or span_and_answer, not 'span'"):
        attention_mask([3], [1], [2], 4, "span")
    with pytest.raises(InputError, match="one of each for every row"):
        attention_mask([3, 3], [1], [2], 4)


@functools.partial(jax.jit, static_argnums=0)
def logits(model, params, tokens, until, held=None, is_held=None):
    """Returns the logits, and each layer's keys and values.

    Tokens marked in `is_held` take their keys and values from `held`.
    """

    def attend(queries, memory, _sinks, other):
        if other is not None:
            memory = jax.tree.map(lambda a, b: jnp.where(is_held[:, None], a, b), other, memory)
        return pack_attention(queries, memory, until[None], kernel=model.kernel), memory

    contexts = held or [None] * model.architecture.layers
    inputs = tokens[None], jnp.arange(len(tokens))[None], attend, contexts
    hidden, memories, _ = decoder.apply(model, params, *inputs)
    return hidden[0] @ decoder.output_head(model, params).T, memories


@pytest.mark.parametrize("mode", [*MODES, "causal"])
def test_the_prompt_reaches_the_answer_only_through_the_span(tiny_model, mode):
    rng, index, (start, end) = np.random.default_rng(0), np.arange(20), (7, 12)
    tokens = rng.integers(4, 20, 20)
    other = np.where(index < start, (tokens + 1) % 20, tokens)
    until = np.full(20, 20) if mode == "causal" else visible_until(index, 20, start, end, mode)
    before, memories = logits(*tiny_model, tokens, until)
    free, _ = logits(*tiny_model, other, until)
    held, _ = logits(*tiny_model, other, until, memories, (start <= index) & (index <= end))
    assert np.abs(free - before)[end + 1 :].max() > 0.01
    change = np.abs(held - before)[end + 1 :].max()
    assert change > 0.01 if mode == "causal" else change < 1e-6


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pauses", [False, True])
def test_cached_generation_equals_the_teacher_forced_pass(tiny_folder, tiny_model, mode, pauses):
    rng, span = np.random.default_rng(1), 5
    # These lengths put the span within one tile of the KV cache, and across two.
    lengths = 5, 6, 17, 130, 158
    prompts = [rng.integers(4, len(tiny.VOCABULARY), length).tolist() for length in lengths]
    sampling = Sampling(
        distribution=Distribution(),
        group_size=3,
        max_new_tokens=20,
        eos_ids=(0,),
        slots=4,
        max_prompts=5,
        max_prompt_tokens=160,
        span=Span(span, mode == "span_and_answer"),
    )
    engine = NativeEngine(tiny_model[0], Tokenizer(tiny_folder))
    engine.set_weights(tiny_model[1], 0)
    sampler, results = engine.sampler(sampling, 0), []
    for number, prompt in enumerate(prompts):
        sampler.submit(Request(number, prompt, [Response()] * 3))
    while len(results) < len(prompts):
        for result in sampler.step() + (sampler.pause(finish=False) if pauses else []):
            if all(response.is_finished for response in result.responses):
                results.append(result)
            else:
                sampler.submit(Request(result.id, prompts[result.id], result.responses))

    assert sum(len(response.tokens) for result in results for response in result.responses) > 100
    for number, responses, _ in results:
        close = len(prompts[number]) - 1
        until = visible_until(np.arange(180), 180, close + 1 - span, close, mode)
        for response in responses:
            tokens = np.resize(prompts[number] + response.tokens, 180)
            table = np.array(jax.nn.log_softmax(logits(*tiny_model, tokens, until)[0]))[close:]
            expected = table[np.arange(len(response.tokens)), response.tokens]
            np.testing.assert_allclose(response.logprobs, expected, atol=1e-5)
