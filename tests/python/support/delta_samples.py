"""The run in tests/data/deltas. `python delta_samples.py DIRECTORY` writes it."""

import sys

import torch

import torchcairn as tc


def state_at(step):
    """A tensor of each width, with changes of each size, one that stays and one that is new."""
    places = torch.arange(1024)
    spread = (places * 7919 % 1013 - 500) * 2.0 ** (places % 13 - 20)
    moved = spread + sum((places % (29 + it) == 3) * (-3.0) ** -it for it in range(1, step + 1))
    return {
        "double": moved.double().repeat(3),
        "float": moved.float(),
        "bfloat16": moved.bfloat16(),
        "codes": (places // 4 + (places % 400 < step)).to(torch.uint8),
        "frozen": spread.double().repeat(2),
        "count": torch.tensor(step),
    }


if __name__ == "__main__":
    with tc.Manager(f"{sys.argv[1]}/run", {}, deltas=True) as manager:
        for step in range(1, 5):
            manager.state = state_at(step)
            manager.save(step)
