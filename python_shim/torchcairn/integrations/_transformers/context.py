"""What a Trainer holds for torchcairn, in one attribute. A subclass may use any other name."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor

import torchcairn as tc
from torchcairn._api.drafts import Draft
from torchcairn._api.library_runs import LibraryRun, Step
from torchcairn._state.kinds.shards.zero_buffers import is_engine
from torchcairn._upstream.prepared_loaders import PreparedLoader
from torchcairn.integrations._transformers.pretrained import Files

PREFIX = "checkpoint-"
STATE_NAME = "trainer_state.json"  # transformers writes it last.
SAVING_MODEL = ("save_model", "_save")
SAVING = (*SAVING_MODEL, "_save_optimizer_and_scheduler")


class TrainerDraft(Draft):
    """The Trainer itself writes all files that are not deferred into the folder."""

    def __init__(self, *, is_sharded: bool, defers_model: bool, defers_optimizer: bool) -> None:
        super().__init__()
        self.is_sharded = is_sharded
        self.defers_model, self.defers_optimizer = defers_model, defers_optimizer
        self.weights: Files = {}
        self.has_gathered = False  # Sharded weights, for the library's own file of them.
        self.has_optimizer = False
        self.is_in_place = False  # The library writes to the step's own path, and that is moved.
        self.sample: torch.Tensor | None = None  # Of the weights, as the library was given them.


class WrittenOnce:
    """Stands for a tokenizer, which takes longer to write than a snapshot does."""

    def __init__(self, processor: Any) -> None:
        self.processor, self._folder = processor, tempfile.TemporaryDirectory()
        processor.save_pretrained(self._folder.name)

    def save_pretrained(self, folder: str) -> None:
        shutil.copytree(
            self._folder.name, folder, dirs_exist_ok=True, copy_function=shutil.copyfile
        )


@dataclass
class Context:
    run: LibraryRun | None = None
    loader: PreparedLoader | None = None
    saving: tc.SaveHandle | None = None
    after_commit: list[Callable[[], object]] = field(default_factory=list)
    may_defer: bool = True  # Whether the large files can wait for the background.
    draft: TrainerDraft | None = None  # While the library is saving.
    processor: WrittenOnce | None = None
    step: Step | None = None  # While the library is loading.
    has_resumed_generators: bool = False


def context_of(trainer: Any) -> Context:
    context: Context = vars(trainer).get("_torchcairn") or Context()
    trainer._torchcairn = context
    return context


def has_own(trainer: Any, *methods: str) -> bool:
    """Whether a subclass overrides one of the methods."""
    classes = (it for it in type(trainer).__mro__ if not it.__module__.startswith("torchcairn."))
    owners = [trainer, *(it for it in classes if it is not transformers.Trainer)]
    return any(name in vars(it) for it in owners for name in methods)


def may_use_files_at_once(trainer: Any) -> bool:
    """Whether a subclass goes on after the library's save. TRL's do their work before."""
    owners = (it for it in type(trainer).__mro__ if "_save_checkpoint" in vars(it))
    known = ("torchcairn.", "transformers.", "trl.")
    return any(not it.__module__.startswith(known) for it in owners)


def seeds_of(trainer: Any) -> list[int | None]:
    return [trainer.args.seed, trainer.args.data_seed]


def bare_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def engine_of(trainer: Any) -> Any:
    """DeepSpeed's engine, once there is one."""
    return trainer.model_wrapped if is_engine(trainer.model_wrapped) else None


def optimization(trainer: Any) -> dict[str, Any]:
    scaler = getattr(trainer.accelerator, "scaler", None)
    parts = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "scaler": scaler}
    return {name: it for name, it in parts.items() if it is not None}


def sample_of_weights(trainer: Any) -> torch.Tensor:
    parts = [it.detach() for it in trainer.model.parameters()]
    parts = [it.to_local() if isinstance(it, DTensor) else it for it in parts]
    corners = [it[(slice(2),) * it.dim()].flatten() for it in parts if it.is_floating_point()]
    return torch.cat([it.to(trainer.args.device, torch.float32) for it in corners]).nan_to_num()
