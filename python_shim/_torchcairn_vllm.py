"""The entry point for vLLM, which calls it in each of its processes.

It lies beside the package, so that a server that does not use torchcairn never loads it.
"""

# ruff: noqa: PLC0415 - Nothing is imported until it is needed.

import functools
import logging
import sys
from typing import Any

NAME = "torchcairn"


@functools.cache
def register() -> None:
    """Gives vLLM the load format and the weight transfer backend `torchcairn`."""
    try:
        # Without the hooks a server would answer from stale caches, so those come first.
        _watch_arguments()
        if "vllm.v1.engine.core" in sys.modules:
            _watch_engine_core()
        _register_loader()
        _register_backend()
    except (ImportError, AttributeError) as error:
        logging.getLogger(NAME).warning("this release of vLLM cannot use torchcairn: %s", error)


def _register_loader() -> None:
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class TorchcairnLoader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            """Each rank reads its own boxes where they are stored."""

        def load_weights(self, model: Any, model_config: Any) -> None:
            from torchcairn.integrations._vllm.starting import load_weights

            load_weights(self.load_config, model, model_config)

    register_model_loader(NAME)(TorchcairnLoader)


def _register_backend() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    module = "torchcairn.integrations._vllm.backend"
    WeightTransferEngineFactory.register_engine(NAME, module, "TorchcairnBackend")


def _watch_arguments() -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.load_format == NAME:
            from torchcairn.integrations._vllm.configuration import find_configuration

            find_configuration(self)
        config = create(self, *arguments, **keywords)
        if _is_used_by(config):
            _watch_engine_core()  # A forked core does not call register() again.
        return config

    EngineArgs.create_engine_config = create_engine_config


@functools.cache
def _watch_engine_core() -> None:
    from vllm.v1.engine.core import EngineCore

    # The core loads plugins in its constructor, and calls this once the workers have their model.
    initialize = EngineCore._initialize_kv_caches

    @functools.wraps(initialize)
    def initialize_kv_caches(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_used_by(self.vllm_config):
            from torchcairn._upstream.vllm_engines import report_steps

            report_steps(self)
        return initialize(self, *arguments, **keywords)

    EngineCore._initialize_kv_caches = initialize_kv_caches


def _is_used_by(config: Any) -> bool:
    backend = getattr(getattr(config, "weight_transfer_config", None), "backend", None)
    return NAME in (config.load_config.load_format, backend)
