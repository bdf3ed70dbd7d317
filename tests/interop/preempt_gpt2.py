"""Fine-tunes GPT-2 on 2 ranks with DataLoader workers, stops the job ten times, and compares.

`python preempt_gpt2.py FOLDER` needs transformers and 8 GB in FOLDER, and downloads the model.
"""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import torchcairn as tc

NAME = "openai-community/gpt2"
STEPS = 24
LENGTH = 24


def train(directory, every_steps):
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: PLC0415

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    text = (Path(__file__).parents[2] / "examples" / "demo.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, LENGTH, 1)
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    torch.manual_seed(rank)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": tc.RNG()}

    options = {"every_steps": every_steps, "keep_last": 1, "save_on_sigterm": True}
    with tc.Manager(directory, state, **options) as manager:
        done = manager.restore() or 0
        order = random.Random(rank).choices(range(len(windows)), k=STEPS)[done:]
        loader = torch.utils.data.DataLoader(
            windows, sampler=order, num_workers=2, generator=torch.Generator()
        )
        for step, batch in enumerate(loader, done + 1):
            if rank == 0:
                print(step, flush=True)
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            schedule.step()
            manager.save(step, force=step == STEPS)
            if manager.should_stop:
                break
    dist.destroy_process_group()


def start(directory, every_steps):
    """Both ranks in one new process group. Rank 0 hosts the store, and prints each step's start."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    del store
    ranks = []
    for rank in range(2):
        ranks.append(
            subprocess.Popen(
                [sys.executable, __file__, directory, str(every_steps)],
                env={**os.environ, **settings, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
                process_group=ranks[0].pid if ranks else 0,
            )
        )
    return ranks


def main(folder):
    moments = random.Random(0)
    stops = [signal.SIGTERM, signal.SIGKILL] * 5
    moments.shuffle(stops)
    run = tc.Manager(folder / "stopped", {}, read_only=True)
    for number in stops:
        ranks = start(folder / "stopped", 1)
        for _ in range(moments.randint(1, 2) + (number == signal.SIGKILL)):
            begun = int(ranks[0].stdout.readline())
        time.sleep(moments.uniform(0, 2))
        os.killpg(ranks[0].pid, number)
        codes = [rank.wait(300) for rank in ranks]
        print(f"{number.name} after step {begun} began: exits {codes}, steps {run.steps()}")
        if number == signal.SIGTERM:
            assert codes == [0, 0]
            assert run.latest_step() >= begun

    for name in ("stopped", "unbroken"):
        assert [rank.wait() for rank in start(folder / name, STEPS)] == [0, 0]
    stopped, unbroken = (tc.load_inference(folder / name) for name in ("stopped", "unbroken"))
    assert run.latest_step() == STEPS
    assert stopped.keys() == unbroken.keys()
    assert all(torch.equal(stopped[key], unbroken[key]) for key in unbroken)
    print(f"All {len(unbroken)} tensors are equal after {STEPS} steps.")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        train(sys.argv[1], int(sys.argv[2]))
