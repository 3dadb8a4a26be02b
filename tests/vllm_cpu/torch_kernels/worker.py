"""vLLM's C++ kernels for the CPU, reimplemented in plain torch.

Logit bias, `min_tokens`, prompt logprobs and speculative decoding are not
supported. In each kernel, `rows` are the indices of the batch's requests in the runner's tables,
and request `i` has the batch's tokens from `starts[i]` to `starts[i + 1]`.
"""

import itertools

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
from vllm import _cpu_ops as ops  # This must be imported after the worker.
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention


class Worker(CPUWorker):
    """vLLM's CPU worker, unchanged. Setting it as `worker_cls` makes vLLM import these kernels."""


def kernel(function):
    setattr(ops, function.__name__, function)
    return function


def _lengths(rows, starts):
    return starts[: len(rows) + 1].diff().long()


@kernel
def gather_block_table_cpu(table, out, rows, num_blocks, _padded_rows):
    out[: len(rows)] = table[rows] * (torch.arange(table.shape[1]) < num_blocks[rows, None])


@kernel
def compute_slot_mapping_cpu(table, out, rows, starts, positions, block, _enabled, pad):
    owners = rows.repeat_interleave(_lengths(rows, starts))
    positions = positions[: len(owners)]
    out.fill_(pad)
    out[: len(owners)] = table[owners, positions // block].long() * block + positions % block


@kernel
def prepare_prefill_inputs_cpu(inputs, _next, rows, starts, tokens, prefill_lengths, computed):
    bounds = starts.tolist()
    for row, start, end in zip(rows.tolist(), bounds, bounds[1:], strict=False):
        if (done := int(computed[row])) < prefill_lengths[row]:
            inputs[start:end] = tokens[row, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, totals):
    lengths = _lengths(rows, starts)
    totals.zero_()
    totals[: len(rows)] = computed[rows] + lengths
    offsets = (computed[rows] - starts[: len(rows)]).repeat_interleave(lengths)
    positions[: len(offsets)] = offsets + torch.arange(len(offsets))


@kernel
def prepare_mrope_positions_cpu(positions, _prompts, shifts, rows, starts, _lengths, computed):
    assert not shifts.any(), "there are no images"
    prepare_pos_seq_lens_cpu(rows, starts, computed, positions[0], computed.clone())
    positions[1:] = positions[0]


@kernel
def combine_sampled_and_draft_tokens_cpu(
    inputs, rows, last, starts, totals, prefill_lengths, _drafts, _bounds, count, _width
):
    assert count == len(rows), "there is no speculative decoding"
    ends = starts[1 : count + 1].long() - 1
    is_decoding = totals[:count] > prefill_lengths[rows]
    inputs[ends[is_decoding]] = last[rows[is_decoding], 0].to(inputs.dtype)
    return ends


@kernel
def post_update_cpu(rows, computed, last, counts, sampled, drawn, rejected, starts, tokens, totals):
    computed[rows] += (_lengths(rows, starts) - rejected).to(computed.dtype)
    rows, new = rows[drawn > 0], sampled[drawn > 0, 0]
    last[rows, 0], tokens[rows, totals[rows]] = new.to(last.dtype), new.to(tokens.dtype)
    totals[rows] += 1
    if counts is not None and counts.numel():
        counts[rows, new] += 1


@kernel
def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, apply_temperature, *_):
    def draw(row, temperature, seed, position):
        if not temperature:
            return row.argmax()
        generator = torch.Generator().manual_seed(hash((seed, position)) % 2**63)
        uniform = torch.rand(len(row), generator=generator).clamp_(min=1e-30)
        noise = uniform.log_().neg_().log_()
        return ((row / temperature if apply_temperature else row) - noise).argmax()

    settings = temperatures[rows].tolist(), seeds[rows].tolist(), positions.tolist()
    return torch.stack(list(map(draw, logits.float(), *settings)))


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    key_cache[slots // block, :, slots % block] = key[: len(slots)]
    value_cache[slots // block, :, slots % block] = value[: len(slots)]


@kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest
):
    assert rest["causal"] and not rest["softcap"]
    assert rest["alibi_slopes"] is None
    lengths = query_start_loc.diff()
    _, key_heads, block, size = key_cache.shape
    # Requests with the same number of new tokens are computed together.
    for new in filter(None, lengths.unique().tolist()):
        requests = (lengths == new).nonzero()[:, 0]
        totals = seq_lens[requests]
        blocks = block_table[requests, : -(-int(totals.max()) // block)].long()
        at = blocks[:, None, :], torch.arange(key_heads)[None, :, None]
        keys, values = (cache[at].flatten(2, 3) for cache in (key_cache, value_cache))
        places = query_start_loc[requests, None] + torch.arange(new)
        positions = totals[:, None] - new + torch.arange(new)
        mask = torch.arange(keys.shape[2]) <= positions[:, None, :, None]
        if (window := rest["sliding_window"]) > 0:
            mask &= torch.arange(keys.shape[2]) > positions[:, None, :, None] - window
        queries = query[places].transpose(1, 2)
        if (
            sinks := rest["s_aux"]
        ) is not None:  # One more key of zeros, with the sink as its bias.
            keys, values = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (keys, values))
            bias = torch.where(mask, 0.0, -torch.inf).expand(-1, len(sinks), -1, -1)
            mask = torch.cat([bias, sinks[:, None, None].expand(*bias.shape[:3], 1)], dim=-1)
        elif new == 1:  # Treats the query heads that share a key head as rows of one query.
            queries = queries.reshape(len(requests), key_heads, -1, size)
        result = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
        output[places] = result.reshape(len(requests), -1, new, size).transpose(1, 2)


@kernel
def cpu_prepack_moe_weight(weight, _isa):
    return weight.clone()


@kernel
def cpu_fused_moe(out, x, gate_up, down, gate_up_bias, down_bias, gates, chosen, activation, *_):
    y = torch.einsum("nh,nkoh->nko", x, gate_up[chosen])
    if activation == "swigluoai":
        y += gate_up_bias[chosen]
        gate, up = y[..., ::2].clamp(max=7), y[..., 1::2].clamp(-7, 7)
        y = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    else:
        gate, up = y.chunk(2, dim=-1)
        y = torch.nn.functional.silu(gate) * up
    y = torch.einsum("nki,nkhi->nkh", y, down[chosen])
    out[:] = ((y if down_bias is None else y + down_bias[chosen]) * gates[..., None]).sum(dim=1)


def gated_delta_net(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    """torch reads the operator's schema from these annotations."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    batch, (recents, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    decays = (-layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)).exp()
    bounds, slots = batch.non_spec_query_start_loc.tolist(), batch.non_spec_state_indices_tensor
    for row, (start, end) in enumerate(itertools.pairwise(bounds)):
        recent, state = recents[slots[row]], states[slots[row]]
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            recent[:] = state[:] = 0
        window = torch.cat([recent, mixed_qkv[start:end]])
        recent[:] = window[-len(recent) :]
        x = torch.nn.functional.conv1d(window.T, layer.conv1d.weight, groups=window.shape[1]).T
        queries, keys, values = (y[0] for y in layer.rearrange_mixed_qkv(x * x.sigmoid()))
        queries, keys = (
            (y * (y.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(
                len(state) // y.shape[1], 1
            )
            for y in (queries, keys)
        )
        for at, query, key, value in zip(range(start, end), queries, keys, values, strict=True):
            state *= decays[at, :, None, None]
            error = value - (state @ key[..., None])[..., 0]
            state += (b[at, :, None].sigmoid() * error)[..., None] * key[:, None]
            core_attn_out[at] = (state @ query[..., None])[..., 0] / query.shape[1] ** 0.5


gdn_attention.cpu_gdn_attention_core = gated_delta_net
torch.ops._C.init_cpu_memory_env = lambda nodes: None
