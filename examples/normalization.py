"""Keeps a policy's normalization statistics with its checkpoints, and serves from those alone."""

import tempfile

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import torchcairn as tc


def statistics(rows: torch.Tensor) -> dict[str, torch.Tensor]:
    exact = rows.double()
    std, mean = torch.std_mean(exact, dim=0, correction=0)
    return {
        "mean": mean,
        "std": std,
        "q01": exact.quantile(0.01, 0),
        "q99": exact.quantile(0.99, 0),
    }


def train(directory: str, observations: torch.Tensor, actions: torch.Tensor) -> None:
    stats = statistics(observations)
    inputs = ((observations - stats["mean"]) / stats["std"]).float()
    policy = nn.Linear(3, 1)
    average = AveragedModel(policy, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.2)

    state = {"policy": policy, "average": average, "optimizer": optimizer}
    # Each step gets the statistics inside its own commit, so they cannot part from the weights.
    assets = {"norm_stats.json": {"observation": stats}}
    with tc.Manager(directory, state, keep_last=1, every_steps=20, assets=assets) as manager:
        for _ in manager.epochs(60):
            optimizer.zero_grad()
            nn.functional.mse_loss(policy(inputs), actions).backward()
            optimizer.step()
            average.update_parameters(policy)


def serve(directory: str, observation: torch.Tensor) -> float:
    manager = tc.Manager(directory, {}, read_only=True)
    step = manager.path(manager.steps()[-1])
    policy = nn.Linear(3, 1)
    policy.load_state_dict(tc.load_inference(step))  # The average; no optimizer state is read.
    stats = tc.load_asset(step, "norm_stats.json")["observation"]
    return policy((observation - torch.tensor(stats["mean"])) / torch.tensor(stats["std"])).item()


if __name__ == "__main__":
    torch.manual_seed(0)
    observations = 100 + 5 * torch.randn(1000, 3)
    with tempfile.TemporaryDirectory() as run:
        train(run, observations, observations[:, :1] - 100)
        action = serve(run, torch.tensor([107.0, 100, 100]))
    print(f"the action for an observation of 107 is {action:.1f}")
