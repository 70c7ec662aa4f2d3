"""vLLM's W8A8 layers for a GPU, with plain PyTorch for the GEMM itself."""

from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum


class Anywhere:
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None


class TritonFp8BlockLinearKernel(Anywhere, linear.TritonFp8BlockLinearKernel):
    def apply_block_scaled_mm(self, A, B, As, Bs):
        x = A.float() * As.repeat_interleave(128, 1)
        return x @ (B.float() * Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(B)]).T


class CutlassFp8LinearKernel(Anywhere, linear.CutlassFp8LinearKernel):
    def apply_scaled_mm(self, *, A, B, out_dtype, As, Bs, bias, output_shape):
        out = (A.float() * As) @ (B.float() * Bs.flatten())
        return (out if bias is None else out + bias).to(out_dtype).view(output_shape)


def install(patch):
    patch.setitem(
        linear._POSSIBLE_FP8_BLOCK_KERNELS, PlatformEnum.CPU, [TritonFp8BlockLinearKernel]
    )
    patch.setitem(linear._POSSIBLE_FP8_KERNELS, PlatformEnum.CPU, [CutlassFp8LinearKernel])
