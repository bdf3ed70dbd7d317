"""The private parts of the libraries that the integrations rest on. A new release may move them."""

import inspect
import re

import accelerate
import lightning
import pytest
import transformers

from torchcairn.integrations.transformers import TrainerMixin

# Each private method that is overridden, and the parameters that the override names.
OVERRIDES = {
    "_get_output_dir": ["trial"],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_maybe_log_save_evaluate": None,
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_save_scaler": ["output_dir"],
}


def calls_in(function):
    return set(re.findall(r"\bself\.(\w+)\(", inspect.getsource(function)))


def test_every_override_is_listed():
    private = {it for it in vars(TrainerMixin) if re.match("_[a-z]", it)}
    assert private & set(dir(transformers.Trainer)) == set(OVERRIDES)


@pytest.mark.parametrize("name", OVERRIDES)
def test_the_trainer_has_the_method_and_calls_it(name):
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


def test_lightning_s_uploading_loggers_say_whether_they_upload():
    for name in ("WandbLogger", "MLFlowLogger"):
        assert "self._log_model = " in inspect.getsource(getattr(lightning.pytorch.loggers, name))
