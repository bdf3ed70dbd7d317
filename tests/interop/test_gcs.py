"""gs:// against an emulator on loopback, which tools/test-interop installs."""

import os
import socket
import subprocess
import time

import pytest
import torch
from stores import check_conformance, check_killed_rolled_back_and_resumed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torchcairn as tc
from helpers import assert_same
from object_store import free_port
from ranks import run_ranks

# By itself it serves one request at a time, and Arrow keeps a download open beside the next.
EMULATOR = """
import http.server, sys
http.server.HTTPServer = http.server.ThreadingHTTPServer
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="checkpoints").run()
"""


@pytest.fixture
def endpoint(monkeypatch):
    port = free_port()
    with subprocess.Popen([os.environ["GCS_EMULATOR_PYTHON"], "-c", EMULATOR, str(port)]) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)) != 0:
                assert server.poll() is None
                time.sleep(0.05)
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_the_driver_conforms(endpoint):
    check_conformance("gs", "gs://checkpoints")


def test_a_run_is_killed_rolled_back_and_resumed(endpoint):
    check_killed_rolled_back_and_resumed(["gs://checkpoints/run"])


def test_a_manager_prunes_and_resumes(endpoint):
    state = {"w": torch.zeros(3)}
    with tc.Manager("gs://checkpoints/run", state, keep_last=2, assets={"a/b": b"c"}) as manager:
        for _ in manager.epochs(4):
            state["w"] += 1
    state["w"].zero_()
    again = tc.Manager("gs://checkpoints/run", state)
    assert (again.restore(), again.steps(), state["w"][0]) == (3, [2, 3], 4)
    tc.verify(again.path(2))


def save_rows_and_restore_columns(_rank, endpoint):
    os.environ["STORAGE_EMULATOR_HOST"] = endpoint
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(30.0).view(5, 6)
    tc.save("gs://checkpoints/x", distribute_tensor(whole, mesh, [Shard(0)]))
    tc.restore("gs://checkpoints/x", columns := distribute_tensor(0 * whole, mesh, [Shard(1)]))
    assert_same(columns.full_tensor(), whole)


def test_two_ranks_reshard(endpoint):
    run_ranks(2, save_rows_and_restore_columns, endpoint)


def test_a_missing_bucket_is_no_fresh_start(endpoint):
    with pytest.raises(tc.StorageError, match="does not exist"):
        tc.Manager("gs://misspelt/run", {})
