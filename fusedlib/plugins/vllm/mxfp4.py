"""gpt-oss's routed experts in vLLM, as views of the tensors that vLLM's own kernels read."""

from typing import Any

from fusedlib.plugins.adapter import bias_of
from fusedlib.plugins.sites import Left
from fusedlib.reference.activation import GPT_OSS
from fusedlib.reference.mxfp4 import HOPPER, HOPPER_TILE
from fusedlib.reference.weights import Scaling, Weight, scales_shape

UNIT = GPT_OSS._asdict()
"""vLLM's "swigluoai" as keywords of `experts`. Its kernels fix the limit, whatever the config."""
_LAYOUTS: dict[tuple[str, str], Scaling] = {
    ("HopperMXValueLayout", "HopperMXScaleLayout"): HOPPER,
    ("StridedLayout", "StridedLayout"): "mxfp4",
}


def is_mxfp4(routed: Any) -> bool:
    return hasattr(routed.quant_method, "mxfp4_backend")


def mxfp4_experts(routed: Any) -> tuple[Weight, Weight]:
    """gate_up and down of a loaded `RoutedExperts`, with their biases.

    Under tensor parallelism, vLLM loads zeros for down's bias on all ranks but the first, so the
    all-reduce counts it once. It pads the inner size with zeros, which add nothing.
    """
    method = routed.quant_method
    if type(method).__name__ != "GptOssMxfp4MoEMethod":
        raise Left(f"{type(method).__name__} is not the method of gpt-oss's MXFP4 checkpoints")
    if (backend := method.mxfp4_backend.value) != "TRITON":
        raise Left(
            f"the chain does not read the MXFP4 layout of vLLM's {backend} back end; "
            "on an H100 or H200, pass --moe-backend triton"
        )
    return _weight(routed, "w13"), _weight(routed, "w2")


def _weight(routed: Any, name: str) -> Weight:
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import weight_mx_scale

    values = getattr(routed, f"{name}_weight_triton")
    scales = weight_mx_scale(getattr(routed.quant_method, f"{name}_precision_config"))
    of_values, of_scales = values.storage.layout, scales.storage.layout
    names = type(of_values).__name__, type(of_scales).__name__
    if (scaling := _LAYOUTS.get(names)) is None:
        raise Left(f"on this GPU, vLLM keeps MXFP4 weights in its {' and '.join(names)}")
    experts, depth, rows = values.shape
    if scaling == HOPPER and (of_values.mma_version, of_scales.num_warps) != (3, 8):
        raise Left("this triton_kernels has a Hopper layout that the chain does not know")
    if scaling == HOPPER and (rows % HOPPER_TILE or depth % HOPPER_TILE):
        raise Left(f"its experts are {[rows, depth]}, which are not multiples of {HOPPER_TILE}")
    # vLLM keeps both transposed, and pads the scales' rows.
    width = scales_shape((experts, rows, depth), scaling)[-1]
    return Weight(
        values.storage.data.mT, scales.storage.data.mT[..., :width], scaling, bias_of(routed, name)
    )
