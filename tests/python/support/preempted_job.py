"""A job with DataLoader workers, for test_preemption.py."""

import signal
import sys
import time

import torch


def main(directory, start_method, number, when):
    import torchcairn as tc  # noqa: PLC0415 - So a spawned worker does not import it by itself.

    if when == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as Loader  # noqa: PLC0415
    else:
        Loader = torch.utils.data.DataLoader  # noqa: N806
    loader = Loader(
        range(10**6), num_workers=1, multiprocessing_context=start_method, persistent_workers=True
    )
    options = {"save_on_sigterm": True} if number == signal.SIGTERM else {"save_on_signals": number}
    with tc.Manager(directory, {}, every_steps=10**6, **options) as manager:
        batches = iter(loader)
        if when != "starting":
            next(batches)
        print("ready", flush=True)
        sys.stdin.readline()
        time.sleep(0.2)  # Enough for a worker to die.
        for _ in range(10):
            next(batches)
        assert manager.save(7)
        assert manager.should_stop


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
