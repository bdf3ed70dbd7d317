"""Catches what save_pretrained() hands to safetensors, so that it can be written later."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch

from torchcairn._upstream.patching import replaced
from torchcairn._upstream.torch_files import is_ordinary

# Under a name that is missing here, a library writes the file itself, which only takes longer.
_NAMES = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}


@contextlib.contextmanager
def catching(folder: Path, caught: dict[str, Any], *, takes_all: bool) -> Iterator[None]:
    """Files in `folder` go into `caught` by their names, unless they would come out otherwise."""
    save_file = safetensors.torch.save_file

    def catch(tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
        is_usual = set(metadata or ()) <= {"format"} and all(map(is_ordinary, tensors.values()))
        if Path(filename).is_relative_to(folder) and (is_usual or takes_all):
            caught[os.path.relpath(filename, folder)] = dict(tensors)
        else:
            save_file(tensors, filename, metadata)

    with contextlib.ExitStack() as patches:
        for module, name in _NAMES.items():
            if hasattr(sys.modules.get(module), name):
                patches.enter_context(replaced(sys.modules[module], name, catch))
        yield
