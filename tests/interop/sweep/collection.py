"""Every optimizer of pytorch-optimizer, as it comes and with each of its switches flipped."""

import functools
import inspect
import re

import pytorch_optimizer as library
import torch
import torch.distributed as dist
from pytorch_optimizer.optimizer import OPTIMIZERS
from pytorch_optimizer.optimizer.utils import galore, graft, partition, preconditioner
from sweep.jobs import closure_for, loss_of, network, optimizing, plain_step

import torchcairn as tc

# These make what is periodic happen several times before the save, and after it.
PERIODS = {
    "update_proj_gap": 4,
    "preconditioning_compute_steps": 4,
    "start_preconditioning_step": 4,
    "precondition_frequency": 4,
    "update_freq": 4,
    "num_iterations": 40,
    "num_data": 100,
    "warmup_steps": 5,
}
STABLE = {"BSAM": {"rho": 1e-4, "lr": 0.01}, "LBFGS": {"lr": 0.01, "max_iter": 2}}
WITH_CLOSURE = {"AliG", "BSAM", "LBFGS", "SAM", "WSAM", "FriendlySAM", "LookSAM"}
ONLY_MATRICES = {"DeMo", "LBFGS", "SpectralSphere"}
DISTRIBUTED = {"DeMo", "DistributedMuon"}
WITH_HESSIAN = {"AdaHessian", "SophiaH"}


def closure_step(model, optimizer, number):
    closure = closure_for(model, number)
    closure()
    optimizer.step(closure)


def hessian_step(model, optimizer, number):
    closure_for(model, number, create_graph=True)()
    optimizer.step()


def fused_step(model, optimizer, number):
    if getattr(optimizer, "clip_grad_norm", None):
        optimizer.grad_norm(loss_of(model, number))
    optimizer.fused_backward(loss_of(model, number), 0.01)


def step_for(cls):
    if hasattr(cls, "fused_backward"):
        return fused_step
    if cls.__name__ in WITH_HESSIAN:
        return hessian_step
    return closure_step if cls.__name__ in WITH_CLOSURE else plain_step


def alone(cls, dtype=torch.float32, **options):
    model, accepted = network().to(dtype), inspect.signature(cls).parameters
    if cls.__name__ == "AdaLOMO":  # It cannot factor a convolution's moments.
        model[0].weight.requires_grad_(False)
    if cls.__name__ in DISTRIBUTED and not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    options = {name: it for name, it in PERIODS.items() if name in accepted} | options
    options |= STABLE.get(cls.__name__, {})
    matrices = [it for it in model.parameters() if it.ndim == 2]
    others = [it for it in model.parameters() if it.ndim != 2]
    groups = [{"params": matrices}, {"params": others}]
    if cls.__name__ in ONLY_MATRICES:
        groups = groups[:1]
    if "use_muon" in inspect.getsource(cls):
        groups = [groups[0] | {"use_muon": True}, groups[1] | {"use_muon": False}]
    if "update_proj_gap" in inspect.getsource(cls):
        groups[0] |= {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"}
    optimizer = cls(model if "model" in accepted else groups, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizing(model, optimizer, step_for(cls))


def around_an_instance(cls, step=plain_step):
    model = network()
    optimizer = cls(torch.optim.AdamW(model.parameters()))
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizing(model, optimizer, step)


def around_a_class(cls):
    model = network()
    first = (model,) if "model" in inspect.signature(cls).parameters else ()
    return optimizing(model, cls(*first, model.parameters(), torch.optim.AdamW), closure_step)


def gsam():
    model = network()
    base = torch.optim.AdamW(model.parameters())
    rates = library.CosineScheduler(base, t_max=40, max_lr=1e-2)
    rho = library.ProportionScheduler(rates, max_lr=1e-2, max_value=0.1, min_value=0.01)

    def step(model, optimizer, number):
        closure = closure_for(model, number)
        optimizer.step(lambda: (None, closure()))
        rates.step()
        optimizer.update_rho_t()

    optimizer = library.GSAM(model.parameters(), base, model, rho)
    return optimizing(model, optimizer, step, rates=rates, rho=rho)


def projected_step(model, optimizer, number):
    optimizer.zero_grad()
    optimizer.pc_backward([loss_of(model, number), -loss_of(model, number + 100) / 2])
    optimizer.step()


def scaled_step(model, optimizer, number):
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, number))
    optimizer.step()


def half_precision():
    model = network().half()
    optimizer = library.SafeFP16Optimizer(torch.optim.AdamW(model.parameters()))
    return optimizing(model, optimizer, scaled_step)


def switches(cls):
    for name, parameter in inspect.signature(cls).parameters.items():
        if isinstance(parameter.default, bool):
            yield name, not parameter.default


def teach():
    """The way out for the jobs that are refused."""
    helpers = (galore, graft, preconditioner, partition)
    for cls in (it for module in helpers for it in vars(module).values() if isinstance(it, type)):
        if cls.__module__.startswith("pytorch_optimizer"):
            tc.register(cls)
    tc.register(library.CosineScheduler)
    tc.register(library.ProportionScheduler)


# These raise or diverge by themselves, with no checkpoint involved.
UNFIT = re.compile(
    r".*-(maximize|capturable|differentiable)|SGD-nesterov|FlashAdamW-fused|ROSE-wd_schedule"
    r"|SOAP-merge_dims|(LoRARite|Adai)-bfloat16"
)
WRAPPERS = ("Lookahead", "Magma", "OrthoGrad", "TRAC", "ScheduleFreeWrapper")
JOBS = {
    "GSAM": gsam,
    "PCGrad": functools.partial(around_an_instance, library.PCGrad, projected_step),
    "SafeFP16Optimizer": half_precision,
}
for _name in WRAPPERS:
    JOBS[_name] = functools.partial(around_an_instance, getattr(library.optimizer, _name))
for _name in ("SAM", "WSAM", "FriendlySAM", "LookSAM"):
    JOBS[_name] = functools.partial(around_a_class, getattr(library, _name))
for _cls in OPTIMIZERS.values():
    if _cls.__name__ not in WRAPPERS:
        JOBS[_cls.__name__] = functools.partial(alone, _cls)
        JOBS[f"{_cls.__name__}-bfloat16"] = functools.partial(alone, _cls, torch.bfloat16)
        for _name, _value in switches(_cls):
            JOBS[f"{_cls.__name__}-{_name}"] = functools.partial(alone, _cls, **{_name: _value})
JOBS = {name: job for name, job in JOBS.items() if not UNFIT.fullmatch(name)}
