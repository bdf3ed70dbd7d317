"""What is stored in tests/data/first_release/objects and tests/data/kinds.

Neither those files nor these values may change. `python object_samples.py FUNCTION DIRECTORY` made
each, the former with the first release.
"""

import dataclasses
import datetime
import decimal
import enum
import sys
import uuid

import torch
from torch import nn

import torchcairn as tc
from subclasses import Scaled
from wrappers import Attributes, Counting, Delegating, Sharpness


def counting(first, *shape):
    return (first + torch.arange(torch.Size(shape).numel())).float().reshape(shape)


def layer(number):
    made = nn.Linear(2, 2)
    made.load_state_dict({"weight": counting(number, 2, 2), "bias": counting(number, 2)})
    return made


def with_hook(parameters):
    optimizer = torch.optim.Adam(parameters)
    optimizer.register_state_dict_pre_hook(lambda _: None)
    return optimizer


def optimized(cls, number):
    optimizer = cls((model := layer(number)).parameters())
    for parameter in model.parameters() if number else ():
        moments = {name: parameter.detach() * number for name in ("exp_avg", "exp_avg_sq")}
        slots = moments | {"step": torch.tensor(float(number))}
        getattr(optimizer, "inner", optimizer).state[parameter] = slots
    return {"model": model, "opt": optimizer}


@dataclasses.dataclass
class Progress:
    step: int

    def __post_init__(self):
        self.derived = "not saved by the first release"


def released_objects(number):
    """They are stored in another way now."""
    classes = (Delegating, Sharpness, Counting, with_hook)
    inner = Attributes(count=number, sum=counting(number, 2))
    return {cls.__name__: optimized(cls, number) for cls in classes} | {
        "progress": Progress(number),
        "nest": Attributes(inner=inner, model=layer(number), **{"in": [Attributes(n=number)]}),
    }


class Phase(enum.Enum):
    WARMUP = 0
    DECAY = 1


class Projector:
    def __init__(self, basis):
        self.basis = basis


def new_kinds(number):
    """`number` is 0 or 1."""
    tc.register(Projector)
    matrix = counting(number, 4, 4).tril(number)
    progress, state = Progress(number), optimized(Sharpness, number)
    progress.best = counting(number, number + 1)
    state["opt"].base.state.update(state["opt"].state)
    state["model"].bias.grad = counting(5, 2) if number else None
    weights = torch.quantize_per_tensor(counting(number, 4, 2), 0.5, 0, torch.qint8)
    return state | {
        "gradients": tc.Gradients(state["model"]),
        "keyed": {it: it.detach() * 2 for it in state["model"].parameters()},
        "coo": matrix.to_sparse(),
        "csr": matrix.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(matrix, 0.5 + number, number, torch.qint8),
        "packed": torch.ops.quantized.linear_prepack(weights, counting(number, 4)),
        "nested": torch.nested.nested_tensor([matrix[0, : number + 1], matrix[3]]),
        "jagged": torch.nested.nested_tensor([matrix[: number + 1], matrix], layout=torch.jagged),
        "subclass": Scaled(matrix.to(torch.int8), counting(number, 4, 1)),
        "transposed": Attributes(basis=counting(number, 2, 3).T if number else None),
        "progress": progress,
        "registered": Projector(counting(number, 2)),
        "values": [
            Phase(number),
            datetime.datetime(2026, 1, 2, 3, 4, number, tzinfo=datetime.timezone.utc),
            *(datetime.date(2026, 1, 1 + number), datetime.time(number)),
            *(datetime.timedelta(number), decimal.Decimal(f"{number}.10"), uuid.UUID(int=number)),
        ],
    }


if __name__ == "__main__":
    import object_samples  # So that its classes are stored under their module's name.

    tc.save(sys.argv[2], getattr(object_samples, sys.argv[1])(1))
