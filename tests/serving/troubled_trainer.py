"""The example's trainer, with faults. It keeps each policy beside the model, through torch.save."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from object_store import Server
from serving import ROOT
from torchcairn.integrations import vllm
from torchcairn.integrations._vllm import server

sys.path.append(str(ROOT / "examples"))
import policy_trainer

FOLDER = Path(sys.argv[1]).parent
# By version: the request to the server after which the trainer dies.
DEATHS = {8: "collective_rpc", 19: "pause", 27: "start_weight_update", 41: "update_weights"}
DAMAGED = (5, 13, 14, 30, 44)


def damage(version):
    store = Server(FOLDER)
    store.port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
    for key in store.keys(f"policy/{version}/"):
        if key.endswith((".safetensors", ".data")):
            contents = bytearray(store.request("GET", key))
            for place in range(len(contents) // 4, len(contents) // 2, 997):
                contents[place] ^= 4
            store.request("PUT", key, body=bytes(contents))


def publish(manager, version, servers):
    weights = {name: it.full_tensor() for name, it in manager.state["model"].state_dict().items()}
    if dist.get_rank() == 0:
        torch.save({name: it.bfloat16() for name, it in weights.items()}, FOLDER / f"{version}.pt")
    if version in DAMAGED:
        manager.save(version)
        manager.wait()
        if dist.get_rank() == 0:
            damage(version)
    ask = server.Server._ask

    def ask_and_die(self, endpoint, body=None):
        answer = ask(self, endpoint, body)
        if endpoint.partition("?")[0] == DEATHS.get(version):
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    server.Server._ask = ask_and_die
    outcome = "refused"
    try:
        vllm.publish(manager, version, servers, timeout=600)
        outcome = "updated"
    finally:
        server.Server._ask = ask
        if dist.get_rank() == 0:
            (FOLDER / f"{version}.{outcome}").touch()


policy_trainer.publish = publish
policy_trainer.main()
