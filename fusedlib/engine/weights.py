"""Moves a transformers model's weights to the device, or seeds them there."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from fusedlib.engine.linear import (
    BLOCK,
    EMULATED,
    Fp8Linear,
    Fp8Weight,
    Linear,
    fp8_gemm,
    quantize_weight,
)
from fusedlib.errors import InputError
from fusedlib.reference.formats import Format


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@dataclass
class Weights:
    """Hands out each of a model's tensors. One on the meta device is drawn from `generator`."""

    dtype: torch.dtype
    format: Format | None
    generator: torch.Generator
    stored: dict[nn.Module, Fp8Weight] = field(default_factory=dict)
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
        if not self.format or not quantized or (self.stored and not in_checkpoint):
            return Linear(self._merged(modules), bias)
        if in_checkpoint:
            weight = self._merged_codes(modules, self.format)
        else:
            weight = quantize_weight(self._merged(modules), self.format)
        layer = Fp8Linear(weight, bias, self.format, self.dtype)
        self.gemms[layer.gemm] += 1
        return layer

    def _bias(self, module: nn.Linear) -> Tensor:
        return self.tensor(torch.zeros(module.out_features) if module.bias is None else module.bias)

    def _merged(self, modules: tuple[nn.Linear, ...]) -> Tensor:
        return torch.cat([self.tensor(module.weight) for module in modules])

    def _merged_codes(self, modules: tuple[nn.Linear, ...], format: Format) -> Fp8Weight:
        if format.group and any(module.out_features % BLOCK for module in modules[:-1]):
            raise InputError(
                f"model: its FP8 blocks of {BLOCK} rows do not tile the merged projections; "
                'pass quant="fp8_per_token" to quantise them afresh'
            )
        parts = zip(*(self.stored[module] for module in modules), strict=True)
        return Fp8Weight(*(torch.cat(part).to(self.generator.device) for part in parts))

    def bytes_for(self, model: Any) -> int:
        """The memory that a model's weights will take on the device."""
        size = self.dtype.itemsize
        total = size * sum(parameter.numel() for parameter in model.parameters())
        for module in model.model.layers.modules():
            if self.format and isinstance(module, nn.Linear):
                gemm = fp8_gemm(self.generator.device, self.format, *module.weight.shape)
                total += ((5 if gemm == EMULATED else 1) - size) * module.weight.numel()
        return total


def available_bytes(device: torch.device) -> int:
    """A GPU's free memory, or the host's whole memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().total
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
