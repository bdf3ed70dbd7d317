"""The private parts of FSDP2, and of FullyShardedDataParallel and its flat parameters."""

import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

FSDP2_PACKAGE = "torch.distributed.fsdp._fully_shard"
FLAT_PARAMETER = "_flat_param"  # Its name in a module.
WRAPPED_MODULE = "_fsdp_wrapped_module"
# Attributes that mark a flat parameter, and a parameter that is a view of one.
FLAT_MARK, FLATTENED_MARK = "_shard_param_infos", "_fsdp_flattened"

handle_of = attrgetter("_handle")  # Of a wrapper.
# Of a flat parameter. Each has an item for each of the parameters that it joins.
member_places = attrgetter("_param_infos")
member_shards = attrgetter(FLAT_MARK)
member_shapes = attrgetter("_shapes")
member_sizes = attrgetter("_numels")
member_originals = attrgetter("_params")  # None without use_orig_params.
member_ties = attrgetter("_shared_param_infos")


def shard_of(flat: Any) -> torch.Tensor:
    """While FSDP computes with a flat parameter, that parameter's data is the whole."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard.detach()


def name_if_tensor_parallel(flat: Any) -> str | None:
    return flat._fqns[0] if any(it is not None for it in flat._param_extensions) else None


def free_whole_parameters(handle: Any) -> None:
    if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(free_unsharded_flat_param=True)
        handle.post_reshard()


def narrowed_buffers(root: Any) -> Iterator[tuple[Any, str, torch.dtype]]:
    """The buffers that mixed precision has converted: module, name and original dtype."""
    dtypes = getattr(root, "_buffer_name_to_orig_dtype", {})
    clean = sys.modules["torch.distributed.fsdp._common_utils"].clean_tensor_name
    for path, module in root.named_modules() if dtypes else ():
        for name, buffer in module.named_buffers(recurse=False):
            dtype = dtypes.get(clean(f"{path}.{name}"), buffer.dtype)
            if dtype != buffer.dtype and name not in module._non_persistent_buffers_set:
                yield module, name, dtype


def has_unreduced_gradients(module: Any) -> bool:
    """Under FSDP2, for the parameters that this module manages."""
    state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
    groups = getattr(state, "_fsdp_param_groups", None) or [
        getattr(state, "_fsdp_param_group", None)
    ]
    return any(
        it.unsharded_accumulated_grad is not None
        or getattr(getattr(it, "_unsharded_param", None), "grad", None) is not None
        for group in filter(None, groups)
        for it in group.fsdp_params
    )
