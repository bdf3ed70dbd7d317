"""Has a vLLM server say which step it serves, and lets a trainer call its workers."""

import functools
from collections.abc import Callable
from typing import Any

ASK_VERSION = "torchcairn_version"
ASK_ASLEEP = "torchcairn_is_asleep"
PREPARE = "torchcairn_prepare"
PARTLY_UPDATED = "partly updated"  # The version after a failure in the middle of the copy.


def give_workers(name: str, method: Callable[..., object]) -> None:
    """For collective_rpc(). `method` gets the worker first."""
    from vllm.v1.worker.worker_base import WorkerBase  # noqa: PLC0415 - A trainer has no vLLM.

    setattr(WorkerBase, name, method)


def report_steps(core: Any) -> None:
    """vLLM leaves the version and the caches to the caller, who may die between two requests."""
    call_workers = core.collective_rpc

    def version() -> str:
        versions = set(call_workers(ASK_VERSION))
        return str(versions.pop()) if len(versions) == 1 else PARTLY_UPDATED

    @functools.wraps(call_workers)
    def collective_rpc(method: object, *arguments: Any, **keywords: Any) -> Any:
        asleep = core.model_executor.sleeping_tags  # /is_sleeping does not tell a pause from it.
        if method == ASK_ASLEEP:
            return [sorted(asleep)]
        if method != "update_weights":
            return call_workers(method, *arguments, **keywords)
        if "weights" in asleep:
            raise RuntimeError("the server's weights are asleep. Wake them up first")
        try:
            results = call_workers(method, *arguments, **keywords)
        except Exception:
            if version() == PARTLY_UPDATED:
                core.set_weight_version(PARTLY_UPDATED)
            raise
        core.set_weight_version(version())
        if not core.is_scheduler_paused():  # A pause says itself what becomes of them.
            core._reset_caches()
        return results

    core.set_weight_version(version())
    if getattr(core.vllm_config.weight_transfer_config, "backend", None) == "torchcairn":
        core.collective_rpc = collective_rpc
