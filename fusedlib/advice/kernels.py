"""What a GPU kernel does, told from its name."""

import re

from fusedlib.evidence.privacy import anonymous

GLUE = ("norm", "rope and cache", "quantize", "activation", "routing", "elementwise")
"""The classes that move a few kilobytes, and that fusing can absorb."""

_LONGEST = 2000
_ROPE = "rotary|rope(?!rt)|_and_cache|(store|set|write|update)_(mla_)?(kv|cache)"
_ACTIVATION = "silu|gelu|glu|relu|act_and_mul|activation|sigmoid"
_NO_GEMM = "^(?!.*(gemm|matmul|marlin))"
_COMPILED = (
    ("rope and cache", _ROPE),
    ("norm", "norm|rsqrt"),
    ("activation", _ACTIVATION),
    ("quantize", "amax|quant|clamp"),
    ("sampling", "argmax"),
    ("elementwise", ""),
)
"""Inductor names a kernel after all that it fuses, and after the GEMM that reads it."""
_WRITTEN = (
    ("communication", "[nr]ccl|all_?(reduce|gather|to_?all)|reduce_?scatter|cross_device|deep_ep"),
    (
        "sampling",
        "sampl|gumbel|argmax|penalt|logprob|top_?k_?top_?p|top_?p|multinomial|temperature",
    ),
    ("sampling", "rejection|residual_mass|logits_stats|sumexp"),
    ("elementwise", "^mem(cpy|set)|^at::native::(?!.*(norm|topk))"),
    ("attention", "attention|attn|(^|_)att(_|$)|flash_?fwd|flash::|fmha|xqa|kernel_mha"),
    ("attention", "batch(decode|prefill)|delta|gdn|kda|conv1d|(^|_)conv_|selective_s|ssm|mamba"),
    ("rope and cache", _ROPE),
    ("experts", "finalize|moe_sum|reduce_grouped|^_reduce(_forward)?(_|$)|unpermute"),
    ("routing", "top_?k|routing|moe_align|expert_?(tokens|maps|prefix)|bitmatrix|ragged"),
    (
        "routing",
        "^grouping_kernel|expt_data|moe_fused_gate|expandinput|computestrides|(?<!no)permute",
    ),
    ("norm", f"^weaving_kernel|{_NO_GEMM}.*norm"),
    ("activation", f"{_NO_GEMM}.*({_ACTIVATION})"),
    ("quantize", f"scale_1x128|cvt_fp16|{_NO_GEMM}.*(quant|cast_(to|from)_mxfp)"),
    ("experts", "^(?!.*router).*(moe|expert)|grouped_?(gemm|mm)|matmul_ogs|^bmm_"),
    ("experts", "^_(p_)?matmul(_[nt]{3}|$)|^(gate_up|up|down)_"),
    ("gemm", "gemm|gemv|nvjet|cublas|xmma|matmul|marlin|machete|linear|^cijk_|splitk"),
    ("gemm", "^triton_tem|_mm(_|$)|wvsplit|sum_parts|dot_kernel"),
    (
        "attention",
        "mla|merge|combine|^(cached|finish)_kernel|_fwd_(grouped_)?kernel|reduce_segments|paged",
    ),
    ("elementwise", "elementwise|copy|fill|gather|scatter|index|indices|embed|slot|seq_lens|cub::"),
    ("elementwise", "prepare|update|metadata|split|concat|zero|position|^_?(add|mul)_"),
)
"""The first match counts."""
_GROUPED_GEMM = r"groupproblem|gemmtype\)[1-9]|grouped(masked|contig|with)"


def classify(name: str) -> str:
    """Template arguments name much that a kernel does not do, so they only settle a doubt."""
    whole, own = name[:_LONGEST].lower(), _own_name(name).lower()
    if own.startswith("at::native::") and "argmax" in whole:
        return "sampling"
    rules = _COMPILED if re.match("triton_(poi|red|per|for|unk|_?[0-9]*$)", own) else _WRITTEN
    found = (kind for text in (own, whole) for kind, pattern in rules if re.search(pattern, text))
    kind = next(found, "other")
    return "experts" if kind == "gemm" and re.search(_GROUPED_GEMM, whole) else kind


def short(name: str) -> str:
    """A name with no arguments and no path, to fit a table."""
    name = anonymous(_own_name(name))
    return name if len(name) <= 72 else f"{name[:45]}...{name[-24:]}"


def _own_name(name: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::", "", name[:_LONGEST])
    name = re.sub(r"^(cutlass::(device_kernel|Kernel2?)<|\w+::enable_sm\w+<)+", "", name)
    return re.split(r"(?<=\w)[<(]", name)[0]
