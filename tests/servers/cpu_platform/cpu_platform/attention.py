"""Causal paged attention in plain PyTorch. A cache is [blocks, heads, slots, keys | values]."""

from types import SimpleNamespace

import torch
from vllm.v1.attention.backends import cpu_attn


class Builder(cpu_attn.CPUAttentionMetadataBuilder):
    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        step = common_attn_metadata
        return SimpleNamespace(
            query_start_loc=step.query_start_loc, max_query_len=step.max_query_len,
            seq_lens=step.seq_lens, block_table=step.block_table_tensor,
            num_actual_tokens=step.num_actual_tokens,
        )  # fmt: skip


def scales(layer):
    """Of an FP8 cache's row."""
    return torch.stack([layer._k_scale, layer._v_scale]).repeat_interleave(layer.head_size)


class Impl(cpu_attn.CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (rows,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        new = torch.cat([key[rows], value[rows]], -1)
        if kv_cache.itemsize == 1:
            new = (
                (new / scales(layer)).clamp(-448, 448).to(torch.float8_e4m3fn).view(kv_cache.dtype)
            )
        kv_cache[slots // size, :, slots % size] = new

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        starts = attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            if not length:
                continue
            rows = slice(starts[request], starts[request + 1])
            blocks = attn_metadata.block_table[request, : -(-length // kv_cache.shape[2])]
            both = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            if both.itemsize == 1:
                both = both.view(torch.float8_e4m3fn).float() * scales(layer)
            k, v = both.chunk(2, -1)
            q = query[rows].transpose(0, 1)
            visible = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
            if layer.sliding_window:
                visible = visible.triu(length - q.shape[1] - layer.sliding_window + 1)
            seen, group = visible.any(0), len(q) // len(k)  # a freed block may hold anything
            k, v = (x[:, seen].repeat_interleave(group, 0).float() for x in (k, v))
            scores = (q.float() @ k.mT * self.scale).masked_fill(~visible[:, seen], -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if self.sinks is not None:
                total = total.logaddexp(self.sinks.float()[:, None, None])
            output[rows] = ((scores - total).exp() @ v).transpose(0, 1).to(output.dtype)
        return output


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Impl

    @staticmethod
    def get_builder_cls():
        return Builder
