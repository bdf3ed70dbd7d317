"""The snippets of docs/guides/trainers.md run, in order, and the README's line is one of theirs."""

import os
import re

import torchcairn as tc
from helpers import ROOT
from jobs import Job, launch


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_page(job):
    os.chdir(job.directory)
    exec("\n".join(blocks("docs/guides/trainers.md", "python")), {"__name__": "page"})


def test_the_page_runs(tmp_path):
    launch(1, run_page, Job(tmp_path))
    made = ["out/checkpoint-6", "lit/last.ckpt", "project/checkpoints/checkpoint_0", "steps/step-6"]
    assert [tc.standing(tmp_path / it) for it in made] == ["committed"] * 4


def test_the_readme_s_line_is_on_the_page():
    (line,) = re.findall(r"^\+(.*\n)", "".join(blocks("README.md", "diff")), re.MULTILINE)
    assert line in "".join(blocks("docs/guides/trainers.md", "python"))
