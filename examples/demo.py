"""Trains a small transformer, kills it, resumes it, and compares with an unbroken run."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchcairn as tc

STEPS = 60
SAVE_EVERY = 10
KILL_AFTER = 34
CONTEXT = 32
WIDTH = 64


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def train(directory: Path, device: str) -> None:
    """Prints each step and its loss. Run it again, and it goes on from its last checkpoint."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if device != "cpu":  # By default, a GPU gives other last bits in each run.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    text = torch.tensor(list(Path(__file__).with_name("demo.txt").read_bytes()))
    windows = text.unfold(0, CONTEXT + 1, 1)
    model = Transformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": tc.RNG()}
    with tc.Manager(directory, state, every_steps=SAVE_EVERY, keep_last=2) as manager:
        done = manager.restore() or 0
        for step in range(done + 1, STEPS + 1):
            batch = windows[torch.randint(len(windows), (16,))].to(device)
            guesses = model(batch[:, :-1]).flatten(0, 1)
            loss = nn.functional.cross_entropy(guesses, batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            manager.save(step)
            print(step, loss.item(), flush=True)


def run(directory: Path, device: str, kill_after: int | None = None) -> dict[int, float]:
    """Trains in a new process, and returns its losses."""
    losses = {}
    command = [sys.executable, __file__, "--train", str(directory), "--device", device]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            step, loss = line.split()
            losses[int(step)] = float(loss)
            if int(step) == kill_after:
                process.kill()
    if process.returncode != (0 if kill_after is None else -signal.SIGKILL):
        sys.exit(f"training ended with status {process.returncode}")
    return losses


def main(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"Training for {STEPS} steps without interruption.")
        whole = run(Path(folder, "whole"), device)
        print(f"Training again, and sending SIGKILL after step {KILL_AFTER}.")
        killed = run(Path(folder, "killed"), device, KILL_AFTER)
        resumed = run(Path(folder, "killed"), device)
    print(f"A new process resumed at step {min(resumed)}.\n")

    print(f"{'step':>4}  {'uninterrupted':<20}{'killed':<20}resumed")
    for step in sorted(
        {1, 20, min(resumed) - 1, min(resumed), max(killed), max(killed) + 1, 50, STEPS}
        & set(whole)
    ):
        print(f"{step:>4}  {whole[step]:<20}{killed.get(step, ''):<20}{resumed.get(step, '')}")
    if 1 in resumed or killed | resumed != whole or resumed | killed != whole:
        sys.exit("\nThe run did not resume exactly.")
    print(f"\nAll {STEPS} losses are equal, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--train", type=Path, metavar="DIRECTORY", help="only train, in this process"
    )
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments.train, arguments.device)
    else:
        main(arguments.device)
