"""One of the two processes of a sweep: `python -m sweep first|second FAMILY FOLDER [PATTERN]`.

The first saves each job part of the way through, and goes on. The second restores each into new
objects, and into ones that have trained already, and goes on. It also takes those back to before
the first step. Both write down how every step ended.
"""

import hashlib
import importlib
import json
import os
import random
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import torchcairn as tc
from helpers import tensor_bytes

SAVED_AFTER, LAST = 13, 32


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def digest(results):
    tensors = [torch.as_tensor(it) for it in results]
    if not all(it.isfinite().all() for it in tensors):
        return "diverged"
    return hashlib.sha256(b"".join(map(tensor_bytes, tensors))).hexdigest()[:8]


def go_on(job):
    return [digest(job.step(number)) for number in range(SAVED_AFTER, LAST)]


def first(make, path):
    seed(0)
    job = make()
    tc.save(f"{path} at first", job.state | {"rng": tc.RNG()})
    for number in range(SAVED_AFTER):
        job.step(number)
    tc.save(path, job.state | {"rng": tc.RNG()})
    return go_on(job)


def second(make, path):
    outcomes = {}
    for name, steps in (("new", 0), ("used", 3)):
        seed(1)
        job = make()
        for number in range(steps):
            job.step(number)
        tc.restore(path, job.state | {"rng": tc.RNG()})
        outcomes[name] = go_on(job)
    tc.restore(f"{path} at first", job.state | {"rng": tc.RNG()})
    for number in range(SAVED_AFTER):
        job.step(number)
    outcomes["taken back"] = go_on(job)
    return outcomes


def main(role, family, folder, pattern=""):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes = {}
    module = importlib.import_module(f"sweep.{family}")
    if os.environ.get("SWEEP_TEACHES"):
        module.teach()
    for name, make in module.JOBS.items():
        if not re.search(pattern, name):
            continue
        try:
            outcomes[name] = {"first": first, "second": second}[role](make, Path(folder, name))
        except tc.CheckpointError as error:
            outcomes[name] = f"refused: {error}"
        except Exception as error:  # noqa: BLE001 - The test reports it.
            outcomes[name] = f"failed: {error!r}"
    Path(folder, f"{role}.json").write_text(json.dumps(outcomes))


main(*sys.argv[1:])
