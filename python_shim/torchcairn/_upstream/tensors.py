"""What PyTorch can do with a tensor only under a private name."""

import sys
from operator import attrgetter
from typing import Any

import torch

SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api.ShardedTensorBase"
SHARD_PLACEMENTS = ("Shard", "_StridedShard", "StridedShard")  # By the names of their classes.

# Of a DTensor. to_local() would go through autograd.
local_of = attrgetter("_local_tensor")
spec_of = attrgetter("_spec")


def local_or_whole(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def dtensor_like(model: Any, local: Any, placements: Any, shape: Any, strides: Any) -> Any:
    """On the mesh of `model`. from_local() would move an offloaded shard to the mesh's device."""
    mesh, cls = model.device_mesh, type(model)
    if local_of(model).device.type in (mesh.device_type, "meta"):
        return cls.from_local(local, mesh, placements, shape=shape, stride=strides)
    empty = torch.empty(local.shape, dtype=local.dtype, device="meta")
    spec = spec_of(cls.from_local(empty, mesh, placements, shape=shape, stride=strides))
    return cls(local, spec, requires_grad=local.requires_grad)


def replicated_like(model: Any, whole: Any) -> Any:
    placements = [sys.modules["torch.distributed.tensor"].Replicate()] * model.device_mesh.ndim
    return dtensor_like(model, whole, placements, whole.shape, whole.stride())


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, this tells meta storages apart."""
    return int(tensor.untyped_storage()._cdata)


def uncoalesced_parts(sparse: torch.Tensor) -> dict[str, Any]:
    return {"indices": sparse._indices(), "values": sparse._values()}


def nested_parts(nested: Any) -> dict[str, Any]:
    if nested.layout is torch.jagged:
        return {
            "values": nested._values,
            "offsets": nested.offsets(),
            "lengths": nested.lengths(),
            "jagged_dim": nested._ragged_idx,
            "min_seqlen": nested._maybe_min_seqlen,
            "max_seqlen": nested._maybe_max_seqlen,
        }
    return {
        "values": nested.detach().values(),
        "sizes": nested._nested_tensor_size(),
        "strides": nested._nested_tensor_strides(),
        "offsets": nested._nested_tensor_storage_offsets(),
    }


def script_class_of(packed: Any) -> str:
    return str(packed._type().qualified_name())


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a __torch_dispatch__(), and so perhaps no data of its own."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return torch._debug_has_internal_overlap(tensor) == 1


def swap_if_unshared(live: torch.Tensor, twin: torch.Tensor) -> bool:
    """swap_tensors() would refuse weak references, such as an LSTM's, though these stay good."""
    is_unshared: bool = live._use_count() == 1  # type: ignore[attr-defined]
    if is_unshared:
        torch._C._swap_tensor_impl(live, twin)
    return is_unshared


def parameter_like(parameter: torch.Tensor, data: torch.Tensor) -> Any:
    """A parameter of the same class, whose constructor is not called."""
    return torch.Tensor._make_subclass(type(parameter), data, parameter.requires_grad)


def strided_nested(values: torch.Tensor, *geometry: torch.Tensor) -> torch.Tensor:
    return torch._nested_view_from_buffer(values, *geometry)


def empty_quantized(shape: list[int], integers: torch.Tensor, **quantizer: Any) -> Any:
    """On the device and in the memory format of `integers`."""
    from torch._prims_common import suggest_memory_format  # noqa: PLC0415

    is_whole = "scale" in quantizer
    make: Any = (
        torch._empty_affine_quantized if is_whole else torch._empty_per_channel_affine_quantized
    )
    order = suggest_memory_format(integers)
    return make(shape, device=integers.device, memory_format=order, **quantizer)
