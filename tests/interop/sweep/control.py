"""A job that leaves its optimizer out of its state, to show that the sweep can tell."""

import torch
from sweep.jobs import Job, network, optimizing


def whole():
    model = network()
    return optimizing(model, torch.optim.AdamW(model.parameters()))


def without_optimizer():
    job = whole()
    return Job({"model": job.state["model"]}, job.step)


JOBS = {"whole": whole, "no-optimizer": without_optimizer}
