"""Adapters for kernels with vLLM's signatures, which an error shows. `yours` is the kernel."""

ADAPTERS = {
    "rms_norm_quant": """\
def adapter(x, weight, eps, residual=None, scale_ub=None):
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    yours(out, x, weight, scales, eps, scale_ub, residual)
    return out, scales, residual""",
    "silu_mul_quant": """\
def adapter(x, quant, scale):
    out = x.new_empty(len(x), x.shape[1] // 2, dtype=torch.float8_e4m3fn)
    yours(out, x, scale)
    return out, scale""",
    "rope": """\
def adapter(positions, q, k, table, style):
    yours(positions, q, k, q.shape[-1], table, style == "neox")
    return q, k""",
    "qk_norm_rope": """\
def adapter(positions, qkv, table, q_weight, k_weight, num_q_heads, num_kv_heads, eps, style):
    heads = num_q_heads, num_kv_heads, num_kv_heads, len(q_weight)
    yours(qkv, *heads, eps, q_weight, k_weight, table, style == "neox", positions)
    return qkv""",
    "grouped_topk": """\
def adapter(logits, top_k, scoring, renormalize):
    if scoring != "softmax":
        raise NotImplementedError(scoring)
    weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
    ids, scratch = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    yours(weights, ids, scratch, logits, renormalize)
    return weights, ids""",
}
ANY_OP = """\
def adapter(**inputs):  # the op's arguments, by name
    out = torch.empty(...)
    yours(out, ...)
    return out"""
