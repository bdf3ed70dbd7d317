"""Runs a function on several real processes that share a gloo group."""

import faulthandler
import logging.handlers
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

# Forking from a process that has done the imports saves seconds for each rank.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torchcairn",
        "pytest",
    ]
)
PATIENCE = 300


def _main(rank, size, port, results, work):
    faulthandler.dump_traceback_later(PATIENCE - 10)  # Shows where a rank hangs.
    function, arguments = work
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        store = dist.TCPStore("127.0.0.1", port, is_master=False)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        results.send((True, function(rank, *arguments)))
    except BaseException:  # noqa: BLE001
        results.send((False, traceback.format_exc()))
    results.recv()  # Stays until the others have finished with its connections.


def new_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def run_ranks(size, function, *arguments, store=None, dying=(), end_together=False):
    """Returns what function(rank, *arguments) gave on each rank, or None for those that died.

    With `end_together`, the first death ends the others too, as under torchrun.
    """
    store = store or new_store()
    pipes, processes = [], []
    for rank in range(size):
        ours, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(
            target=_main, args=(rank, size, store.port, theirs, (function, arguments))
        )
        process.start()
        theirs.close()
        pipes.append(ours)
        processes.append(process)
    try:
        results = [None] * size
        waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, timeout=PATIENCE)
            assert ready, f"ranks {list(waiting.values())} hang"
            rank = waiting.pop(ready[0])
            try:
                succeeded, results[rank] = ready[0].recv()
            except EOFError:
                assert rank in dying, f"rank {rank} died"
                if end_together:
                    break
            else:
                assert succeeded, f"rank {rank}: {results[rank]}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def record_warnings():
    """For a rank, which has no caplog. Returns a function that lists the warnings so far."""
    logging.getLogger("torchcairn").addHandler(log := logging.handlers.BufferingHandler(99))
    return lambda: [it.getMessage() for it in log.buffer if it.levelno == logging.WARNING]


def bytes_read():
    with open("/proc/self/io") as counters:  # noqa: PTH123
        return int(counters.readline().split()[1])
