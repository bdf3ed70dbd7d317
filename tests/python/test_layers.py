"""tools/check_layers.py, which the lint runs on the real tree."""

import subprocess
import sys

import pytest

from helpers import ROOT

STATE = "python_shim/torchcairn/_state"


def complaints(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, ROOT / "tools/check_layers.py", root]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == bool(result.stderr)
    return result.stderr


def test_using_a_lower_layer_is_fine(tmp_path):
    files = {
        "plugin/graph/a.h": '#include "base/b.h"',
        "plugin/base/b.h": "",
        f"{STATE}/kinds/a.py": "from torchcairn._state import b",
        f"{STATE}/b.py": "import torch\nclass B:\n def _own(self, other): other._own()",
        "python_shim/torchcairn/_upstream/c.py": "module._buffers",
    }
    assert not complaints(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"plugin/base/b.h": '#include "graph/a.h"', "plugin/graph/a.h": ""}, "above it"),
        ({"plugin/graph/a.h": "#include <ATen/core/Tensor.h>"}, "LibTorch"),
        ({"plugin/other/a.h": ""}, "no layer"),
        ({f"{STATE}/a.py": "module._buffers"}, "a.py:1 uses _buffers"),
        ({f"{STATE}/a.py": "getattr(module, '_buffers')"}, "a.py:1 uses _buffers"),
        ({f"{STATE}/a.py": "from torch._dynamo import run"}, "uses torch._dynamo.run"),
        (
            {
                "plugin/graph/a.cc": "namespace {\nint twice(int x);\n}  // namespace\n",
                "plugin/base/b.h": "long twice(long x);",
            },
            "private twice()",
        ),
        (
            {
                f"{STATE}/a.py": "def f():\n import torchcairn._state.kinds.b",
                f"{STATE}/kinds/b.py": "",
            },
            "above it",
        ),
        (
            {
                f"{STATE}/a.py": "from . import b",
                f"{STATE}/b.py": "from torchcairn._state.a import f",
            },
            "circle",
        ),
    ],
)
def test_a_breach_is_named(tmp_path, files, complaint):
    assert complaint in complaints(tmp_path, files)
