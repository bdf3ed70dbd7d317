"""The code and schemas in docs/guides/cpp.md and docs/reference/ops.md."""

import re
import runpy

import pytest
import torch

import torchcairn  # noqa: F401
from abilities import needs_torchscript
from helpers import ROOT
from pages import blocks


def without_spaces(text):
    return "".join(text.split())


@pytest.mark.parametrize(
    ("page", "language", "sources"),
    [
        (
            "docs/guides/cpp.md",
            "cpp",
            [
                *("tests/cpp/api/manual_test.cc", "tests/cpp/api/variables_test.cc"),
                *(
                    "examples/trainer.cc",
                    "examples/resuming_trainer.cc",
                    "examples/actor_critic.cc",
                ),
            ],
        ),
        ("docs/guides/cpp.md", "cmake", ["examples/CMakeLists.txt"]),
        ("docs/guides/serving.md", "cpp", ["examples/server.cc"]),
        ("docs/guides/formats.md", "cpp", ["tests/cpp/interop/libtorch_peer.cc"]),
    ],
)
def test_the_cpp_pages_quote_code_that_is_built_and_run(page, language, sources):
    built = without_spaces("".join((ROOT / source).read_text() for source in sources))
    for block in blocks(page, language):
        assert without_spaces(block) in built, block


@needs_torchscript
def test_the_ops_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks("docs/reference/ops.md", "python")))
    assert runpy.run_path(str(script), run_name="page")["eager"].count == 5


def test_the_ops_page_lists_every_public_schema():
    """Serialized models depend on these, so a change here is a change of the format."""
    schemas = {
        str(schema).removeprefix("torchcairn::").replace("__torch__.torch.classes.torchcairn.", "")
        for schema in torch._C._jit_get_all_schemas()
        if re.match("torchcairn::[a-z]", schema.name)
    }
    assert set("".join(blocks("docs/reference/ops.md", "text")).splitlines()) == schemas
