"""The private marks that DeepSpeed's ZeRO leaves on parameters, engines and optimizers."""

from typing import Any


def is_under_zero(parameter: Any) -> bool:
    return bool(vars(parameter).keys() & {"ds_id", "_hp_mapping"})


def master_fragment(parameter: Any) -> Any:
    """Before stage 3: this rank's part of its master weights and of itself, or None."""
    return vars(parameter).get("_hp_mapping")


def optimizer_of(parameter: Any, *, at_stage_3: bool) -> Any:
    return getattr(parameter, "_z3_optimizer" if at_stage_3 else "_zero_optimizer", None)


def has_boundary_set_by_hand(engine: Any) -> bool:
    """Whether the program tells the engine where an accumulation of gradients ends."""
    return engine._is_gradient_accumulation_boundary is not None


def relink_slots(optimizer: Any) -> None:
    """Points the parameters' fragments to the inner optimizer's new slots."""
    if hasattr(optimizer, "_relink_hp_params_optimizer_state"):
        optimizer._relink_hp_params_optimizer_state()
