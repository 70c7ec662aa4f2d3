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
        )  # fmt: skip


class Impl(cpu_attn.CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (rows,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key[rows], value[rows]], -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        starts = attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            blocks = attn_metadata.block_table[request, : -(-length // kv_cache.shape[2])]
            k, v = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, -1)
            q = query[rows].transpose(0, 1)
            visible = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
            output[rows] = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, visible, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Impl

    @staticmethod
    def get_builder_cls():
        return Builder
