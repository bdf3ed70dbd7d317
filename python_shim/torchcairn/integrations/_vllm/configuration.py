"""Lets a run stand where vLLM wants a directory with a configuration and a tokenizer."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm import envs

import torchcairn as tc

_CONFIGURATION = "config.json"
_ENDINGS = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")


def find_configuration(arguments: Any) -> None:
    """Changes vLLM's EngineArgs."""
    run, options = arguments.model, arguments.model_loader_extra_config
    if "path" in options or Path(run, _CONFIGURATION).is_file():
        return
    files = _side_files(run, options.get("step", "latest"))
    if _CONFIGURATION not in files and not arguments.hf_config_path:
        raise tc.NotFoundError(
            f"{run!r} has no asset {_CONFIGURATION!r}. Save one with its steps, or give vLLM the "
            "original model, and the run as `path` in --model-loader-extra-config"
        )
    arguments.model = str(_folder_with(files))
    arguments.tokenizer = None if arguments.tokenizer == run else arguments.tokenizer
    arguments.served_model_name = arguments.served_model_name or run
    arguments.model_loader_extra_config = {**options, "path": run}


def _folder_with(files: dict[str, Any]) -> Path:
    """vLLM keeps compiled models by their path, so the same files get the same folder."""
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    folder = Path(envs.VLLM_CACHE_ROOT, "torchcairn", digest[:32])
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, contents in files.items():
        draft = folder / f".{uuid.uuid4().hex}"
        draft.write_bytes(
            contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        )
        draft.replace(folder / name)
    return folder


def _side_files(run: str, wanted: Any) -> dict[str, Any]:
    failures = []
    for step in _steps_to_try(run, wanted):
        try:
            names = [it for it in tc.inspect(run, step=step).assets if it.endswith(_ENDINGS)]
            return {it: tc.load_asset(run, it, step=step) for it in names if "/" not in it}
        except (tc.CorruptionError, tc.ReplacedError) as error:
            failures.append(error)
    raise failures[0]


def _steps_to_try(run: str, wanted: Any) -> Iterator[Any]:
    yield wanted
    if wanted in ("latest", "best"):
        with tc.Manager(run, {}, read_only=True) as manager:
            yield from reversed(manager.steps())
