"""The snippets of docs/guides/trainers.md run, in order, and the README's lines are theirs."""

import os
import re

import torchcairn as tc
from jobs import Job, launch
from pages import blocks


def run_page(job):
    os.chdir(job.directory)
    exec("\n".join(blocks("docs/guides/trainers.md", "python")), {"__name__": "page"})


def test_the_page_runs(tmp_path):
    launch(1, run_page, Job(tmp_path))
    made = ["out/checkpoint-6", "project/checkpoints/checkpoint_0", "steps/step-6"]
    assert [tc.standing(tmp_path / it) for it in made] == ["committed"] * 3
    assert tc.load(tmp_path / "lit/last.ckpt", select="global_step") == {"global_step": 8}


def test_the_readme_s_lines_are_on_the_page():
    lines = re.findall(r"^\+(.*)", "".join(blocks("README.md", "diff")), re.MULTILINE)
    assert len(lines) == 4
    page = "".join(blocks("docs/guides/trainers.md", "python"))
    for line in lines:
        assert re.search(rf"^{re.escape(line)}[,\n]", page, re.MULTILINE), line
