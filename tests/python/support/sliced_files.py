"""Checkpoints as verl lays them out."""

import torch
import torch.distributed as dist


def save_as_verl(model, optimizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    ending = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(model.state_dict(), folder / f"model_{ending}")
    torch.save(optimizer.state_dict(), folder / f"optim_{ending}")
    dist.barrier()
