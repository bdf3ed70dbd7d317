"""The model that aoti_load_package() returns, whose class PyTorch keeps private."""

from typing import Any


def compiled_model(loader: Any) -> Any:
    from torch.export.pt2_archive._package import AOTICompiledModel  # noqa: PLC0415 - Slow.

    return AOTICompiledModel(loader)
