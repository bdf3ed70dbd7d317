"""The private parts of the libraries that the integrations rest on. A new release may move them."""

import importlib
import inspect
import re

import accelerate
import lightning
import pytest
import safetensors.torch
import transformers

import jobs
from torchcairn._upstream import safetensors_calls
from torchcairn.integrations._transformers.bulk import BulkTrainer
from torchcairn.integrations.transformers import TrainerMixin

# Each private method that is overridden, and the parameters that the override names.
OVERRIDES = {
    "_finish_current_push": [],
    "_get_output_dir": ["trial"],
    "_init_training_state": None,
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_maybe_log_save_evaluate": None,
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
}


def calls_in(function):
    return set(re.findall(r"\bself\.(\w+)\(", inspect.getsource(function)))


def test_every_override_is_listed():
    """They have no other private names, with which a subclass's could clash."""
    own = (*vars(TrainerMixin), *vars(BulkTrainer))
    assert {it for it in own if re.match("_[a-z]", it)} == set(OVERRIDES)


def test_the_libraries_write_safetensors_by_the_names_that_are_caught():
    for module, name in safetensors_calls._NAMES.items():
        assert getattr(importlib.import_module(module), name) is safetensors.torch.save_file


@pytest.mark.parametrize("name", OVERRIDES)
def test_the_trainer_has_the_method_and_calls_it(name):
    if jobs.IS_OLDEST and name == "_init_training_state":
        pytest.skip("it came with release 5")
    parameters = list(inspect.signature(getattr(transformers.Trainer, name)).parameters)
    assert OVERRIDES[name] in (None, parameters[1:])
    assert name in calls_in(transformers.Trainer)


def test_the_trainer_saves_and_loads_nothing_further():
    rotation = {"_rotate_checkpoints"}  # A method until 5.0. It finds only the staging directory.
    assert calls_in(transformers.Trainer._save_checkpoint) - rotation == {
        *("store_flos", "_get_output_dir", "save_model", "_save_optimizer_and_scheduler"),
        *("_save_scaler", "_save_rng_state", "_push_from_checkpoint"),
    }
    loaders = {it for it in dir(transformers.Trainer) if it.startswith("_load_")}
    assert loaders - set(OVERRIDES) == {"_load_scaler", "_load_callback_state"}


def test_accelerate_saves_nothing_further():
    source = inspect.getsource(accelerate.Accelerator.save_state)
    assert set(re.findall(r"\bself\.(_\w+)", source)) == {
        *("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects"),
        "_save_model_state_pre_hook",
    }
    assert list(inspect.signature(accelerate.checkpointing.save_accelerator_state).parameters) == [
        *("output_dir", "model_states", "optimizers", "schedulers", "dataloaders", "process_index"),
        *("step", "scaler", "save_on_each_node", "safe_serialization"),
    ]


def test_the_trainer_deletes_checkpoints_by_a_name_that_is_known():
    source = inspect.getsource(transformers.Trainer._save_checkpoint)
    assert re.search(r"(self\._| )rotate_checkpoints\(", source)


def test_lightning_s_strategies_say_whether_they_save_shards():
    for package in (lightning.pytorch, lightning.fabric):
        strategy = package.strategies.ModelParallelStrategy
        assert "self._save_distributed_checkpoint = " in inspect.getsource(strategy)


def test_lightning_s_uploading_loggers_say_whether_they_upload():
    for name in ("WandbLogger", "MLFlowLogger"):
        assert "self._log_model = " in inspect.getsource(getattr(lightning.pytorch.loggers, name))
