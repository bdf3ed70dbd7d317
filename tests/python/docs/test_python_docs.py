"""The Python snippets of these pages run, in order, as they stand."""

import re

import pytest
import torch

import torchcairn as tc
from helpers import ROOT
from mock_vllm import mock_server
from pages import PAGES, blocks_in, run_page, text_of
from ranks import run_ranks

# Each has a test of its own, below or beside the tests of its subject.
SPECIAL = {
    *("objects", "distributed", "nodes", "moving", "vllm", "tutorial", "ops", "kinds"),
    *("trainers", "deepspeed", "storage", "formats"),
}
ORDINARY = [
    page
    for page in PAGES
    if blocks_in(text_of(page), "python")
    and (ROOT / page).stem not in SPECIAL
    and page != "docs/reference/python.md"  # Its blocks are signatures.
]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with mock_server() as (url, _):
        yield {"http://localhost:8000": url}


@pytest.mark.parametrize("page", ORDINARY)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(0, page, tmp_path)


def test_readme(tmp_path, server):
    run_ranks(1, run_page, "README.md", tmp_path, {}, server | {"/dev/shm": str(tmp_path)})
    steps = [tc.inspect(tmp_path / "runs" / it).step for it in ("first", "big", "policy")]
    assert steps == [19, 999, 999]


def test_vllm_page(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "tc": tc, "model": torch.nn.Linear(4, 2), "step": 7}
    run_page(0, "docs/guides/vllm.md", tmp_path, names, server)
    assert tc.inspect("runs/policy").step == 7


def test_objects_page(tmp_path):
    """What it registers would outlast it in this process."""
    run_ranks(1, run_page, "docs/guides/objects.md", tmp_path)


def test_distributed_page(tmp_path):
    run_ranks(2, run_page, "docs/guides/distributed.md", tmp_path)


def test_nodes_page(tmp_path):
    run_ranks(2, run_page, "docs/guides/nodes.md", tmp_path)


def test_moving_page(tmp_path, monkeypatch):
    """`./dev test-interop` has TensorFlow itself write the old checkpoint."""
    monkeypatch.chdir(tmp_path)
    tc.save("layer", {"dense": {"kernel": torch.ones(3, 2), "bias": torch.tensor([2.0, 3.0])}})
    tc.convert("layer", "pretrained/model.ckpt", to="tf")
    run_page(0, "docs/guides/moving.md", tmp_path)
    assert tc.load("numbered/ckpt-1")["dense"]["bias"].tolist() == [2, 3]


def test_links_lead_somewhere():
    for page in ["README.md", "CONTRIBUTING.md", *PAGES]:
        prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert ((ROOT / page).parent / target).exists(), f"{page} links to {target}"


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## Documentation")[2]
    assert [page for page in PAGES if f"]({page})" not in table] == []
