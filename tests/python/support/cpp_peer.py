"""Runs programs without Python, such as tests/cpp/api/peer.cc."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT

PEER = ROOT / "build" / "tests" / "cpp" / "api" / "api_peer"


def run_program(*command, check=True, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=900, check=False, **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_peer(*arguments, peer=PEER, check=True):
    if not (ROOT / "CMakeLists.txt").exists():
        pytest.skip("only a checkout builds the peers")
    return run_program(peer, *arguments, check=check)


def run_two_peers(*arguments):
    """Each gets its rank as the last argument."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: run_peer(*arguments, rank), range(2)))
