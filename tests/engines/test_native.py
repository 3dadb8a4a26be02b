import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgrpo.batching.packing import Group, Sample, pack
from jgrpo.data import load_problems
from jgrpo.engines.native import cache, decoding, scheduler, states
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.engines.native.inputs import Rows, idle_chunk, idle_slots
from jgrpo.engines.protocol import Request, Response
from jgrpo.engines.sampling import Sampling, Span
from jgrpo.learner.gradient import PolicyModel, score
from jgrpo.models.architecture import read_architecture
from jgrpo.models.decoder import Decoder, forward, output_head
from jgrpo.models.hf.hub import model_folder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.hf.weights import param_shapes
from jgrpo.models.layout import device_bytes
from jgrpo.ops.attention import Paging, paged_attention, pool_shapes
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError, runtime
from tests import emulation, tiny
from tests.models import families

EOS = (tiny.PAD_AND_EOS, tiny.END_OF_TURN)
SAMPLING = Sampling(
    distribution=Distribution(),
    group_size=4,
    max_new_tokens=40,
    eos_ids=EOS,
    slots=6,
    max_prompts=30,
    max_prompt_tokens=16,
)
REQUESTS = [
    Request(i, [tiny.BOS, *np.random.default_rng(i).integers(4, 20, size).tolist()], [])
    for i, size in enumerate([0, 15, 3, 7, 7, 1, 12])
]


@pytest.fixture
def start(tiny_folder, tiny_model):
    """Returns an engine, and a sampler to which the requests have been submitted."""

    def go(requests=REQUESTS, model=tiny_model, stop=(), seed=0, **changes):
        sampling = dataclasses.replace(SAMPLING, **changes)
        engine = NativeEngine(model[0], Tokenizer(tiny_folder), stop=stop)
        engine.set_weights(model[1], 0)
        sampler = engine.sampler(sampling, seed)
        for request in requests:
            sampler.submit(request._replace(responses=[Response()] * sampling.group_size))
        return engine, sampler

    return go


@pytest.fixture
def generate(start):
    def run(requests=REQUESTS, *args, **changes):
        _, sampler = start(requests, *args, **changes)
        groups = {}
        while len(groups) < len(requests):
            groups |= {result.id: result.responses for result in sampler.step()}
        assert sampler.pause(finish=False) == []
        return [groups[request.id] for request in requests]

    return run


def tokens_of(groups):
    return [[response.tokens for response in group] for group in groups]


def mismatch(model, params, distribution, requests, responses):
    """Returns the absolute gap between the trainer's and the sampler's logprob of each token."""
    groups = [
        Group(request.prompt, [Sample(r.tokens, r.logprobs, 0.0) for r in group])
        for request, group in zip(requests, responses, strict=True)
    ]
    gaps = []
    for packs in pack(groups, length=256, rows=1):
        logprobs = score(PolicyModel(model, distribution), params, packs).logprobs
        gaps.append(np.abs(logprobs - packs.sampler_logprobs)[packs.sequences >= 0])
    return np.concatenate(gaps)


@pytest.mark.parametrize(
    "distribution",
    [Distribution(), Distribution(temperature=0.7, top_p=0.8), Distribution(top_k=4, top_p=0.9)],
)
def test_sampler_and_trainer_agree(generate, tiny_model, distribution):
    groups = generate(distribution=distribution)
    assert mismatch(*tiny_model, distribution, REQUESTS, groups).max() < 1e-4
    moved = tiny.perturbed(tiny_model[1], 0.1, seed=1)
    gaps = mismatch(tiny_model[0], moved, distribution, REQUESTS, groups)
    assert np.isfinite(gaps).all()
    assert gaps.mean() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("distribution", [Distribution(), Distribution(temperature=0.7, top_p=0.8)])
def test_sampler_and_trainer_agree_on_smollm2(generate, distribution):
    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    model, tokenizer = tiny.load(folder), Tokenizer(folder)
    questions = ["What is 17 + 25?", "Tell me a story.", "Why is the sky blue?", "Name a fruit."]
    problems = load_problems([{"prompt": question} for question in questions], folder)
    requests = [Request(i, problem.tokens, []) for i, problem in enumerate(problems)]
    sizes = {"slots": 12, "max_prompt_tokens": 48, "eos_ids": tokenizer.eos_ids}
    groups = generate(requests, model, distribution=distribution, **sizes)
    gaps = mismatch(*model, distribution, requests, groups)
    print(f"{len(gaps)} tokens: mean {gaps.mean():.1e}, largest {gaps.max():.1e}")
    assert gaps.max() < 1e-4


def test_in_bfloat16_they_agree_roughly(generate, tiny_model):
    model = tiny_model[0].clone(dtype=jnp.bfloat16, attention_dtype=jnp.bfloat16), tiny_model[1]
    groups = generate(model=model)
    assert mismatch(*model, Distribution(), REQUESTS, groups).mean() < 0.01
    assert 1e-4 < mismatch(*tiny_model, Distribution(), REQUESTS, groups).mean() < 0.02


def test_greedy_follows_the_largest_logit(generate, tiny_model):
    groups = generate(distribution=Distribution(temperature=0), group_size=1, max_new_tokens=6)
    for request, (response,) in zip(REQUESTS, groups, strict=True):
        tokens = np.resize([*request.prompt, *response.tokens], 24)
        best = tiny.logits(*tiny_model, tokens).argmax(-1)[len(request.prompt) - 1 :]
        assert response.tokens == best[: len(response.tokens)].tolist()


def test_a_response_depends_on_its_key_alone(generate):
    expected = tokens_of(generate())
    assert tokens_of(generate(slots=28)) == expected
    assert tokens_of(generate(slots=1)) == expected
    assert tokens_of(generate(REQUESTS[::-1])) == expected[::-1]
    assert tokens_of(generate(seed=1)) != expected
    assert expected[3] != tokens_of(generate([REQUESTS[3]._replace(id=99)]))[0]
    assert len({tuple(tokens) for tokens in expected[1]}) == 4


def test_any_eos_ends_a_response_and_stays_in_it(generate):
    responses = [response for group in generate(max_new_tokens=12) for response in group]
    assert {r.tokens[-1] for r in responses if r.finish_reason == "stop"} == set(EOS)
    assert {len(r.tokens) for r in responses if r.finish_reason == "length"} == {12}
    for response in responses:
        assert not set(response.tokens[:-1]) & set(EOS)
        assert len(response.logprobs) == len(response.tokens)
        assert response.text == "".join(tiny.VOCABULARY[t] for t in response.tokens if t > 3)


def test_a_stop_string_ends_a_response_at_the_token_that_completes_it(generate):
    def text(tokens):
        return "".join(tiny.VOCABULARY[t] for t in tokens)

    free = [response.tokens for group in generate(eos_ids=()) for response in group]
    across_bursts = text(free[0][decoding.BURST - 2 : decoding.BURST + 2])
    stop = (across_bursts, text(free[5][3:5]), text(free[9][-3:]))
    stopped = [response for group in generate(eos_ids=(), stop=stop) for response in group]
    for tokens, response in zip(free, stopped, strict=True):
        ends = [n for n in range(1, 41) if any(s in text(tokens[:n]) for s in stop)]
        assert response.tokens == tokens[: min(ends, default=40)]
        assert response.finish_reason == ("stop" if ends else "length")
    assert {response.finish_reason for response in stopped} == {"stop", "length"}


def test_slots_are_refilled_and_each_prompt_is_prefilled_once(generate, monkeypatch):
    steps, prefilled = [], []
    decode, prefill = decoding.decode, decoding.prefill

    def counting_decode(*arguments):
        result = decode(*arguments)
        steps.append(int(result[1].counts.max()))
        return result

    def counting_prefill(*arguments):
        prefilled.append(int(arguments[-1].active.sum()))
        return prefill(*arguments)

    monkeypatch.setattr(decoding, "decode", counting_decode)
    monkeypatch.setattr(decoding, "prefill", counting_prefill)
    requests = [Request(i, [4 + i // 6, 4 + i % 6, 5, 6], []) for i in range(30)]
    lengths = np.array([len(r.tokens) for group in generate(requests) for r in group])
    in_lockstep = lengths.reshape(-1, SAMPLING.slots).max(axis=1).sum()
    assert sum(steps) <= lengths.sum() / SAMPLING.slots + 40 < 0.7 * in_lockstep
    assert sum(prefilled) == 30


def with_pages(model, count):
    """Returns the change to `SAMPLING` that gives it a cache of this many pages."""
    whole = device_bytes(cache.shapes(model, SAMPLING))
    return {"cache_bytes": whole // cache.page_counts(model, SAMPLING).full * count}


@pytest.fixture
def tight(tiny_model, monkeypatch):
    """A cache for less than two long responses, which start without room to grow."""
    monkeypatch.setattr(scheduler, "_HEADROOM", 1)
    return with_pages(tiny_model[0], 12)


def test_the_tokens_do_not_depend_on_the_budget(generate, tiny_model, tight, caplog):
    expected = tokens_of(generate(eos_ids=()))
    assert "the KV cache is full" not in caplog.text
    groups = generate(eos_ids=(), **tight)
    assert caplog.text.count("the KV cache is full (96 tokens in") == 1
    assert tokens_of(groups) == expected
    assert mismatch(*tiny_model, Distribution(), REQUESTS, groups).max() < 1e-4


def test_a_prompt_is_prefilled_in_chunks(generate, tiny_model):
    model = tiny_model[0].clone(paging=Paging(page=2, tile=3, chunk=2, wide=(2, 2), prefill=3))
    groups = generate(model=(model, tiny_model[1]))
    assert tokens_of(groups) == tokens_of(generate())
    assert mismatch(*tiny_model, Distribution(), REQUESTS, groups).max() < 1e-4


@pytest.fixture(scope="module")
def windowed_folder(tmp_path_factory):
    """A model with one windowed layer and one full one."""
    return families.write_model(tmp_path_factory.mktemp("windowed"), "olmo3")


@pytest.mark.parametrize("span", [None, Span(9, False)])
def test_a_windowed_layer_reuses_its_pages_and_agrees_with_the_trainer(
    generate, windowed_folder, span
):
    model, params = tiny.load(windowed_folder)
    model = model.clone(paging=Paging(page=2, tile=3, chunk=4, wide=(2, 2), prefill=8))
    changes = {"eos_ids": (), "max_new_tokens": 200, "max_prompts": 3, "span": span}
    counts = cache.page_counts(model, dataclasses.replace(SAMPLING, **changes))
    assert counts.windowed < 0.6 * counts.full
    requests = REQUESTS[1:4]
    groups = generate(requests, (model, params), **changes)
    for request, group in zip(requests, groups, strict=True):
        prompt, index = len(request.prompt), np.arange(16 + 200)
        until = np.full_like(index, len(index))
        if span:
            until[: max(0, prompt - span.length)] = prompt
            until[prompt:] *= span.sees_response
        for response in group:
            tokens = np.resize([*request.prompt, *response.tokens], len(index))
            hidden, _ = jax.jit(forward, static_argnums=0)(
                model, params, tokens[None], index[None], until[None]
            )
            logprobs = jax.nn.log_softmax(hidden[0] @ output_head(model, params).T)
            expected = logprobs[prompt - 1 + np.arange(200), np.array(response.tokens)]
            np.testing.assert_allclose(response.logprobs, expected, atol=1e-4)


def test_a_freed_twin_does_not_make_two_prompts_pass_for_one():
    # The first row's window has left its prompt. Twin 1 has since gone to the second row's prompt.
    twins = jnp.array([[7, 1, 2, 3, 4, 5], [0, 1, 6, 0, 0, 0]])
    start, paging = np.array([11, 4]), Paging(page=2, tile=3, chunk=4, wide=(2, 2))
    rows = Rows(np.ones(2, bool), None, start, np.array([5, 5]), twins, twins, None)
    lookup = decoding._access(rows, start[:, None], SAMPLING, paging.page, window=5).lookup
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    shapes = pool_shapes(paging, pages=8, heads=1, size=4, dtype=np.float32)
    inputs = normal((2, 1, 1, 1, 4)), tuple(normal(x.shape) for x in shapes), lookup
    attend = jax.jit(paged_attention, static_argnames=("paging", "bundle"))
    alone, together = (attend(*inputs, paging=paging, bundle=size) for size in (1, 3))
    np.testing.assert_allclose(together, alone, atol=1e-6)


@pytest.mark.parametrize("family", ["olmo3", "mistral"])
def test_a_budget_is_divided_between_windowed_and_full_layers(tmp_path, family):
    model = Decoder(read_architecture(families.write_config(tmp_path, family)))
    long = dataclasses.replace(SAMPLING, max_new_tokens=4000, slots=64)
    whole = device_bytes(cache.shapes(model, long))
    least = cache.with_budget(model, long, None, param_shapes(model), capacity=1).cache_bytes
    for budget in np.geomspace(least, whole, 9).round().astype(int).tolist():
        budgeted = dataclasses.replace(long, cache_bytes=budget)
        assert 0.99 * budget < device_bytes(cache.shapes(model, budgeted)) <= budget
        assert min(cache.page_counts(model, budgeted)) > cache.table_width(model, long)


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.mark.slow
def test_a_hybrids_responses_survive_preemption_and_a_shortage_of_states(
    generate, hybrid_folder, monkeypatch, caplog
):
    model, params = tiny.load(hybrid_folder)
    model = model.clone(paging=Paging(page=2, tile=3, chunk=4, wide=(2, 2), prefill=3))
    monkeypatch.setattr(scheduler, "_HEADROOM", 1)
    budget = 5 * states.state_bytes(model) + 136 * cache.token_bytes(model)
    groups = generate(model=(model, params), eos_ids=(), cache_bytes=budget)
    assert "the KV cache is full (136 tokens and 5 states in" in caplog.text
    assert mismatch(model, params, Distribution(), REQUESTS, groups).max() < 1e-4


@pytest.mark.parametrize("kinds", [{}, {"layer_types": ["linear_attention"] * 3}])
def test_a_budget_is_divided_between_a_hybrids_pages_and_states(tmp_path, kinds):
    model = Decoder(read_architecture(tiny.write_config(tmp_path, **families.HYBRID | kinds)))
    long = dataclasses.replace(SAMPLING, max_new_tokens=400, slots=64)
    whole = device_bytes(cache.shapes(model, long))
    least = cache.with_budget(model, long, None, param_shapes(model), capacity=1).cache_bytes
    for budget in np.geomspace(least, whole, 9).round().astype(int).tolist():
        budgeted = dataclasses.replace(long, cache_bytes=budget)
        pools = cache.shapes(model, budgeted)
        assert budget - states.state_bytes(model) < device_bytes(pools) <= budget
        assert cache.page_counts(model, budgeted).full > cache.table_width(model, long)
        assert len(pools[0].matrices) >= (64 + 2 if cache.serves_every_slot(model, budgeted) else 3)


def test_the_budget_is_the_free_memory_or_the_setting(tiny_model):
    model, params = tiny_model
    long = dataclasses.replace(SAMPLING, max_new_tokens=4000, slots=64)

    def size(sampling, gibibytes=None, others=0):
        budgeted = cache.with_budget(model, sampling, gibibytes, params, others, capacity=2**24)
        return device_bytes(cache.shapes(model, budgeted))

    assert size(long) == pytest.approx(2**23, rel=0.02)
    assert size(long, others=2**23) == pytest.approx(2**22, rel=0.02)
    assert size(long, 2**-9) == 2**21
    on_host = cache.with_budget(model, long, None, jax.device_get(params))
    assert on_host == cache.with_budget(model, long, None, params)
    assert size(SAMPLING, 1) == size(SAMPLING) < 2**18  # Its slots could not fill more.
    assert size(long, others=2**24) == 503 * 8 * 2 * 2 * 16 * 4
    with pytest.raises(InputError, match=r"response of 4,000; set it to 0\.001 or more"):
        size(long, 0.0001)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_program_copies_the_cache(tiny_model, dtype):
    model, params = decoding.sampling_model(tiny_model[0].clone(dtype=dtype)), tiny_model[1]
    sampling = dataclasses.replace(SAMPLING, max_prompts=1024, max_prompt_tokens=4096, slots=32)
    pools, pages = cache.shapes(model, sampling), np.zeros((32, 2), np.int32)
    assert pools[0][0].dtype.itemsize == jnp.dtype(dtype).itemsize
    slots, rows = idle_slots(model, sampling, 32), idle_chunk(model, sampling)
    for program in (
        decoding.decode.lower(model, sampling, params, jax.random.key(0), pools, slots, 1),
        decoding.prefill.lower(model, sampling, params, pools, rows),
        decoding.copy.lower(model, (), pools, pages, pages),
    ):
        sizes = program.compile().memory_analysis()
        assert sizes.alias_size_in_bytes == device_bytes(pools)
        assert sizes.temp_size_in_bytes < device_bytes(pools[0][0]) / 2


@pytest.mark.slow
def test_stragglers_end_in_fewer_slots_and_nothing_else_changes(start, widths, monkeypatch, caplog):
    def run():
        _, sampler = start(slots=32, max_new_tokens=70, eos_ids=EOS[:1])
        late = [r._replace(id=r.id + 10, responses=[Response()] * 4) for r in REQUESTS]
        results = sampler.step()
        with jax.log_compiles():
            while len(results) < 2 * len(REQUESTS):
                if late and len(results) >= 4:
                    sampler.submit(late.pop())
                results += sampler.step()
        return [response for _, group, *_ in sorted(results) for response in group]

    narrowed = run()
    assert set(widths) == {32, 16, 8} and (np.diff(widths) > 0).any()
    assert "Compiling" not in caplog.text
    monkeypatch.setattr(runtime, "narrower_widths", lambda *_: [])
    for ours, plain in zip(narrowed, run(), strict=True):
        assert ours.tokens == plain.tokens
        np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=1e-5)


def with_pauses(engine, sampler, weights, *, finish):
    """Samples all requests, pausing after every two sampler steps to load new weights."""
    groups, version = {}, 0
    while len(groups) < len(REQUESTS):
        results = sampler.step() + sampler.step() + sampler.pause(finish=finish)
        engine.set_weights(weights(version := version + 1), version)
        for result in results:
            if all(response.is_finished for response in result.responses):
                groups[result.id] = result.responses
            else:
                sampler.submit(REQUESTS[result.id]._replace(responses=result.responses))
    return [groups[request.id] for request in REQUESTS]


@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.parametrize("finish", [False, True])
def test_a_paused_response_goes_on_where_it_stopped(
    start, generate, tiny_model, tight, caplog, finish, is_tight
):
    endings = {"eos_ids": ()} if is_tight else {"stop": ("1 ", "a=")}
    started = start(**endings, **tight if is_tight else {})
    groups = with_pauses(*started, lambda _: tiny_model[1], finish=finish)
    assert ("the KV cache is full" in caplog.text) == is_tight
    assert tokens_of(groups) == tokens_of(generate(**endings))
    assert mismatch(*tiny_model, Distribution(), REQUESTS, groups).max() < 1e-4
    most = max(len(set(response.versions)) for group in groups for response in group)
    assert most == 1 if finish else most > (1 if is_tight else 2)


def test_each_token_comes_from_the_weights_that_it_records(start, tiny_model):
    model, params = tiny_model
    both = params, tiny.perturbed(params, 0.1, seed=1)
    groups = with_pauses(*start(), lambda version: both[version % 2], finish=False)
    longest = max(groups[1], key=lambda response: len(set(response.versions)))
    tokens = [*REQUESTS[1].prompt, *longest.tokens]
    logprobs = [jax.nn.log_softmax(tiny.logits(model, weights, tokens)) for weights in both]
    places = enumerate(zip(longest.tokens, longest.versions, strict=True), len(REQUESTS[1].prompt))
    expected = [logprobs[version % 2][place - 1, token] for place, (token, version) in places]
    assert len(set(longest.versions)) > 1
    np.testing.assert_allclose(longest.logprobs, expected, atol=1e-4)


def test_bad_weights_and_prompts_are_errors(start, generate, tiny_model):
    broken = jax.tree.map(lambda x: x * np.nan, tiny_model[1])
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(model=(tiny_model[0], broken))
    with pytest.raises(ValueError, match="17 tokens"):
        generate([Request(0, [5] * 17, [])])
    with pytest.raises(ValueError, match="unfinished response at its limit"):
        start([])[1].submit(Request(0, [5], [Response([5] * 40, [0.0] * 40)] * 4))


@pytest.mark.parametrize(("kernel", "platform"), [("tpu", "tpu"), ("cudnn", "cuda")])
@pytest.mark.parametrize("changes", [{}, {"takes_options": True, "span": Span(3, True)}])
@pytest.mark.parametrize("mesh", ["1x1x1", "2x1x2"])
def test_sampling_lowers_for_accelerators(tiny_folder, kernel, platform, changes, mesh):
    model, params = tiny.load(tiny_folder, mesh)
    model = model.clone(dtype=jnp.bfloat16, attention_dtype=jnp.bfloat16)
    model = decoding.sampling_model(model.clone(paging=emulation.paging_for(kernel)))
    sampling = dataclasses.replace(SAMPLING, **changes)
    pools, rows = cache.shapes(model, sampling), idle_chunk(model, sampling)
    inputs = jax.random.key(0), pools, idle_slots(model, sampling, sampling.slots), 1
    with emulation.lowering():
        text = tiny.export_for(platform, decoding.decode, model, sampling, params, *inputs)
        prefill = tiny.export_for(platform, decoding.prefill, model, sampling, params, pools, rows)
    assert "bf16" in text and "ui16" not in text
    assert ("tpu_custom_call" in text or "__cudnn" in text) == (not changes)
    assert ("tpu_custom_call" in prefill) == (kernel == "tpu" and not changes)
    # The barriers are a workaround for the CPU, and must not reach other platforms.
    assert "optimization_barrier" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "dtype"), [("tpu", jnp.float32), ("cudnn", jnp.bfloat16)])
def test_sampling_with_an_emulated_kernel(generate, windowed_folder, caplog, kernel, dtype):
    """The kernel attends in the full layer, and XLA in the windowed one."""
    paging, (decoder, params) = (
        Paging(kernel, tile=2, prefill=2, on_cpu=False),
        tiny.load(windowed_folder),
    )
    model, requests = (decoder.clone(dtype=dtype, paging=paging), params), REQUESTS[:2]
    with emulation.interpreting_the_tpu(), emulation.replacing_cudnn():
        groups = generate(requests, model, slots=3, group_size=2, max_new_tokens=6)
    assert "sampling attention: " in caplog.text and "falls back" not in caplog.text
    gaps = mismatch(*model, Distribution(), requests, groups)
    assert gaps.max() < (1e-4 if dtype == jnp.float32 else 0.05)
