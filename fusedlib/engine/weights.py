"""Moves a transformers model's weights to the device, or seeds them there."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from fusedlib.engine.linear import Linear
from fusedlib.errors import InputError
from fusedlib.ops.fp8_linear.library import EMULATED, fastest
from fusedlib.reference.formats import BLOCK
from fusedlib.reference.weights import Norm, Scaling, Weight

SCALINGS: dict[str | None, Scaling] = {"fp8_per_token": "channel", "fp8_per_group": "block"}
"""The weights that each format of activations meets."""


@dataclass
class Weights:
    """Hands out each of a model's tensors. One on the meta device is drawn from `generator`."""

    dtype: torch.dtype
    scaling: Scaling | None
    generator: torch.Generator
    stored: dict[nn.Module, Weight] = field(default_factory=dict)
    """An FP8 checkpoint's codes. The layers that it left unquantised stay so."""
    gemms: Counter[str] = field(default_factory=Counter)
    """How many of the FP8 layers made so far use each GEMM."""

    def tensor(
        self,
        source: Tensor,
        dtype: torch.dtype | None = None,
        mean: float = 0.0,
        std: float | None = None,
    ) -> Tensor:
        """Seeded matrices shrink their input a little, which keeps a deep model's values tame."""
        device, dtype = self.generator.device, dtype or self.dtype
        if not source.is_meta:
            return source.detach().to(device, dtype)
        # They are drawn in bfloat16, so that a seed means one model in every dtype.
        drawn = torch.empty(source.shape, device=device, dtype=torch.bfloat16)
        drawn.normal_(mean, std or 0.5 / source.shape[-1] ** 0.5, generator=self.generator)
        return drawn.to(dtype)

    def norm(self, module: Any) -> Norm:
        return Norm(self.tensor(module.weight, mean=1.0, std=0.1), module.variance_epsilon)

    def linear(self, *modules: nn.Linear, quantized: bool = True) -> Linear:
        """One layer whose output is those of `modules`, side by side."""
        bias = None
        if any(module.bias is not None for module in modules):
            bias = torch.cat([self._bias(module) for module in modules])
        in_checkpoint = all(module in self.stored for module in modules)
        if in_checkpoint and quantized:
            weight = self._merged_codes(modules, bias)
        else:
            merged = torch.cat([self.tensor(module.weight) for module in modules])
            scaling = self.scaling if quantized and not self.stored else None
            weight = Weight.quantize(merged, scaling, bias)
        layer = Linear(weight, self.dtype)
        self.gemms.update([layer.gemm] if layer.gemm else [])
        return layer

    def _bias(self, module: nn.Linear) -> Tensor:
        return self.tensor(torch.zeros(module.out_features) if module.bias is None else module.bias)

    def _merged_codes(self, modules: tuple[nn.Linear, ...], bias: Tensor | None) -> Weight:
        if self.scaling == "block" and any(m.out_features % BLOCK for m in modules[:-1]):
            raise InputError(
                f"model: its FP8 blocks of {BLOCK} rows do not tile the merged projections; "
                'pass quant="fp8_per_token" to quantise them afresh'
            )
        parts = zip(*(self.stored[module][:2] for module in modules), strict=True)
        values, scales = (torch.cat(part).to(self.generator.device) for part in parts)
        return Weight(values, scales, self.scaling, bias)

    def bytes_for(self, model: Any) -> int:
        """The memory that a model's weights will take on the device."""
        size, device = self.dtype.itemsize, self.generator.device
        total = size * sum(parameter.numel() for parameter in model.parameters())
        for module in model.model.layers.modules():
            if self.scaling and isinstance(module, nn.Linear):
                gemm = fastest(device, self.scaling == "block", *module.weight.shape, self.dtype)
                total += ((5 if gemm == EMULATED else 1) - size) * module.weight.numel()
        return total


def available_bytes(device: torch.device) -> int:
    """A GPU's free memory, or the host's whole memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().total
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
