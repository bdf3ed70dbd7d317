"""Tensor subclasses that wrap other tensors, as those of quantizing libraries do."""

import enum

import torch


class Rounding(enum.Enum):
    NEAREST = 1
    DOWN = 2


class Scaled(torch.Tensor):
    """Codes of 8 bits, and a scale for each row or, with `is_flat`, for each four elements."""

    @staticmethod
    def __new__(cls, codes, scales, rounding=Rounding.NEAREST):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales, rounding=Rounding.NEAREST):
        self.codes, self.scales, self.rounding = codes, scales, rounding

    @classmethod
    def of(cls, dense, *, is_flat=False, rounding=Rounding.NEAREST):
        blocks = dense.reshape(-1, 4) if is_flat else dense
        scales = blocks.abs().amax(1, keepdim=True) / 127
        codes = (blocks / scales).round().to(torch.int8).reshape(dense.shape)
        return cls(codes, scales.flatten() if is_flat else scales, rounding)

    def __tensor_flatten__(self):
        return ["codes", "scales"], {"rounding": self.rounding}

    @classmethod
    def __tensor_unflatten__(cls, parts, context, _shape, _strides):
        return cls(parts["codes"], parts["scales"], context["rounding"])

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scales})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, _types, args, kwargs=None):
        aten, first = torch.ops.aten, args[0]
        if function in (aten.detach.default, aten.alias.default, aten.view.default):
            return cls(first.codes.detach(), first.scales.detach(), first.rounding)
        if function is aten.copy_.default:
            first.codes.copy_(args[1].codes)
            first.scales.copy_(args[1].scales)
            return first
        raise NotImplementedError(function)


def parts(scaled):
    return {"codes": scaled.codes, "scales": scaled.scales, "rounding": scaled.rounding}


def contents(tensor):
    """Of any composite tensor, as assert_same() can compare it."""
    tensor = tensor.detach()
    if isinstance(tensor, Scaled):
        return parts(tensor)
    if tensor.is_nested:
        return [tensor.layout, *tensor.unbind()]
    if tensor.is_quantized:
        return [tensor.dtype, tensor.qscheme(), tensor.int_repr(), tensor.dequantize()]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values(), tensor.is_coalesced(), tensor.to_dense()]
    return [tensor.layout, tensor.values(), tensor.to_dense()]
