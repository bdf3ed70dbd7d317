"""The weight transfer backend."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

import torchcairn as tc
from torchcairn._formats.opening import Step
from torchcairn._upstream.vllm_engines import PREPARE, give_workers
from torchcairn.integrations._vllm.receiver import Receiver, receiver_of


@dataclass
class Run(WeightTransferInitInfo):
    path: str | None = None


@dataclass
class Update(WeightTransferUpdateInfo):
    path: str | None = None
    step: Step = "latest"
    ticket: str | None = None  # Under which publish() has had the step prepared.


class TorchcairnBackend(WeightTransferEngine[Run, Update]):
    """The model changes only in receive_weights(), and only once all ranks have the step."""

    init_info_cls, update_info_cls = Run, Update
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self.receiver = receiver_of(model) or Receiver(model, vllm_config, {})
        self.receiver.connect()

    def init_transfer_engine(self, init_info: Run) -> None:
        if init_info.path is not None:
            self.receiver.follow(init_info.path)

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: Update) -> None:
        if (path := update_info.path or self.receiver.path) is None:
            raise tc.InvalidArgumentError("the server knows no run yet, so the update needs a path")
        self.receiver.update(path, update_info.step, update_info.ticket, self.device)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self.receiver.close()


give_workers(PREPARE, lambda worker, **it: worker.weight_transfer_engine.receiver.prepare(**it))
