"""The Python snippets of these pages run, in order, as they stand."""

import re

import pytest
import torch

import torchcairn as tc
from helpers import ROOT
from pages import PAGES, blocks, run_page, run_shell, text_of
from ranks import run_ranks

GUIDES = ["saving", "state", "manager", "tools", "serving", "from-torch-save", "from-safetensors"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/guides/{it}.md" for it in GUIDES)])
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(0, page, tmp_path)


def test_objects_page(tmp_path):
    """What it registers would outlast it in this process."""
    run_ranks(1, run_page, "docs/guides/objects.md", tmp_path)


def test_distributed_page(tmp_path):
    run_ranks(2, run_page, "docs/guides/distributed.md", tmp_path)


def test_nodes_page(tmp_path):
    run_ranks(2, run_page, "docs/guides/nodes.md", tmp_path)


def test_dcp_page(tmp_path):
    run_ranks(2, run_page, "docs/guides/from-dcp.md", tmp_path)
    run_shell(*blocks("docs/guides/from-dcp.md", "sh"), tmp_path)
    assert tc.diff(tmp_path / "imported", tmp_path / "new", select="model").equal


def test_tensorflow_page(tmp_path, monkeypatch):
    """Without its first block, which needs TensorFlow. `./dev test-interop` runs that too."""
    monkeypatch.chdir(tmp_path)
    tc.save("layer", {"dense": {"kernel": torch.ones(3, 2), "bias": torch.tensor([2.0, 3.0])}})
    tc.convert("layer", "old/ckpt-1", to="tf")
    run_page(0, "docs/guides/from-tensorflow.md", tmp_path, first_block=1)


def test_links_lead_somewhere():
    for page in ["README.md", "CONTRIBUTING.md", *PAGES]:
        prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert ((ROOT / page).parent / target).exists(), f"{page} links to {target}"


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## Documentation")[2]
    assert [page for page in PAGES if f"]({page})" not in table] == []
