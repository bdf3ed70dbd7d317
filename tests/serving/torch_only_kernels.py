"""Slow PyTorch stand-ins for the compiled CPU kernels that vLLM 0.36 needs to run a decoder.

No speculative decoding, sliding window, ALiBi, soft cap or quantised cache.
"""


# ruff: noqa: PLR0917 - The signatures are vLLM's.

import torch


def platform():
    return "torch_only_platform.TorchOnlyPlatform"


def _requests(slots, starts):
    """(row in the batch, slot in the request table, first token, end token)."""
    edges = starts.tolist()
    return [(row, slot, edges[row], edges[row + 1]) for row, slot in enumerate(slots.tolist())]


def gather_block_table_cpu(table, out, slots, counts, _):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, size, enabled, pad):
    out.fill_(pad)
    for _, slot, a, b in _requests(slots, starts) if enabled else ():
        out[a:b] = table[slot, positions[a:b] // size].long() * size + positions[a:b] % size


def prepare_prefill_inputs_cpu(ids, _, slots, starts, tokens, prompt_len, done):
    for _, slot, a, b in _requests(slots, starts):
        if done[slot] < prompt_len[slot]:
            ids[a:b] = tokens[slot, done[slot] :][: b - a]


def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for row, slot, a, b in _requests(slots, starts):
        positions[a:b] = torch.arange(b - a) + done[slot]
        lengths[row] = done[slot] + b - a


def combine_sampled_and_draft_tokens_cpu(
    ids, slots, last, starts, lengths, prompt_len, _, __, count, ___
):
    assert count == len(slots), "no draft tokens"
    for row, slot, _, b in _requests(slots, starts):
        if lengths[row] > prompt_len[slot]:
            ids[b - 1] = int(last[slot])
    return starts[1 : count + 1].long() - 1


def post_update_cpu(slots, done, last, histogram, sampled, count, rejected, starts, tokens, total):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : count[row]].tolist():
            last[slot] = tokens[slot, total[slot]] = token
            total[slot] += 1
            if histogram is not None:
                histogram[slot, token] += 1
        done[slot] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


def gumbel_sample_cpu(logits, slots, temperature, seeds, positions, divide, *_):
    out = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if heat := float(temperature[slot]):
            rng = torch.Generator().manual_seed(
                hash((int(seeds[slot]), int(positions[row]))) % 2**63
            )
            out[row] = torch.multinomial(
                (logits[row].float() / (heat if divide else 1)).softmax(-1), 1, generator=rng
            )
    return out


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, places, *_, **__):
    rows, size = (places >= 0).nonzero()[:, 0], key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[places[rows] // size, :, places[rows] % size] = new[rows]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest
):
    assert (rest["causal"], rest["sliding_window"], rest["alibi_slopes"]) == (True, -1, None)
    assert not rest["softcap"]
    for row, length, a, b in _requests(seq_lens, query_start_loc):
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        mask = torch.ones(b - a, length, dtype=torch.bool).tril(length - (b - a))
        result = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = result.transpose(0, 1)


def cpu_prepack_moe_weight(weight, _):
    return weight.flip(
        -2
    )  # Like the real one, it spoils weights that are packed twice or not at all.


def cpu_fused_moe(out, tokens, w13, w2, w13_bias, w2_bias, shares, experts, act, *_):
    assert (w13_bias, w2_bias, act) == (None, None, "silu")
    out.zero_()
    for expert in range(len(w13)):
        gate, up = (tokens @ w13[expert].flip(-2).T).chunk(2, -1)
        share = (shares * (experts == expert)).sum(-1, keepdim=True)
        out += share * ((torch.nn.functional.silu(gate) * up) @ w2[expert].flip(-2).T)


def install():
    from vllm import _cpu_ops  # noqa: PLC0415 - vLLM is not ready when it asks for the platform.

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name, function in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, function)
