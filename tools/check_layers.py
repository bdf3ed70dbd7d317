"""Checks that each folder uses only those below it, that no files use each other in a circle, and
that no private function shares its name.

docs/internals/architecture.md explains the layers.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

# From the top down. A file belongs to the first that its path starts with.
LAYERS = [
    "python_shim/torchcairn/integrations/vllm.py",
    "python_shim/_torchcairn_vllm.py",
    "python_shim/torchcairn/integrations/",
    "python_shim/torchcairn/__init__.py",
    *(
        f"python_shim/torchcairn/{name}/"
        for name in ("_api", "_formats", "_state/kinds", "_state", "_upstream", "_native")
    ),
    "ops/private/",
    "ops/public/",
    *(
        f"plugin/{name}/"
        for name in (
            *("binding", "adapters", "cli", "analysis", "serving", "interop", "training"),
            *("run", "nodes"),
            *("save", "restore", "live", "engine", "group", "format", "storage", "match", "graph"),
            *("layout", "base", "include"),
        )
    ),
]
MAY_USE_LIBTORCH = (
    "ops/",
    "plugin/adapters/",
    "plugin/group/c10d_group.cc",
    "plugin/include/",
    "plugin/analysis/numbers.cc",  # Only headers for small floating-point types. It links nothing.
)
INCLUDE_ROOTS = ("ops", "plugin", "plugin/include")


def imported_by(file: Path, root: Path) -> Iterator[Path]:
    """Imports in functions, and those that only a type checker sees, count too."""
    for statement in ast.walk(ast.parse(file.read_text())):
        if isinstance(statement, ast.Import):
            choices = [[alias.name] for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            package = file.relative_to(root / "python_shim").parts[: -statement.level]
            module = ".".join(filter(None, [*package, statement.module]))
            choices = [[f"{module}.{alias.name}", module] for alias in statement.names]
        else:
            continue
        for names in choices:
            stems = [root / "python_shim" / name.replace(".", "/") for name in names]
            paths = [it for stem in stems for it in (stem.with_suffix(".py"), stem / "__init__.py")]
            yield from [path for path in paths if path.is_file()][:1]


def included_by(file: Path, root: Path) -> Iterator[Path]:
    for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
        paths = [file.parent / name, *(root / folder / name for folder in INCLUDE_ROOTS)]
        yield from [path.resolve() for path in paths if path.is_file()][:1]


def functions_in(text: str) -> set[str]:
    """Those outside classes, which clang-format starts in the first column."""
    return set(re.findall(r"^(?!static_assert)\w[^=(\n]*?[ *&](\w+)\(", text, re.MULTILINE))


def name_clashes(root: Path, files: Iterable[Path]) -> Iterator[str]:
    """Files are compiled in batches, where a call may silently go to another file's overload."""
    private: dict[str, list[str]] = defaultdict(list)
    public: dict[str, list[str]] = defaultdict(list)
    for file in sorted(files):
        text, name = file.read_text(), str(file.relative_to(root))
        blocks = re.findall(r"(?ms)^namespace \{$.*?^\}  // namespace$", text)
        is_header = file.suffix == ".h"
        for function in functions_in(text if is_header else "\n".join(blocks)):
            (public if is_header else private)[function].append(name)
    for function, (first, *others) in sorted(private.items()):
        for other in others + public[function]:
            yield f"{first} has a private {function}(), and {other} has one too. Rename one"


def layer_of(name: str) -> int | None:
    return next((i for i, layer in enumerate(LAYERS) if name.startswith(layer)), None)


def complaints(root: Path) -> Iterator[str]:
    python = {file: imported_by(file, root) for file in root.glob("python_shim/**/*.py")}
    sources = (it for top in ("ops", "plugin") for it in (root / top).rglob("*"))
    cpp = {file: included_by(file, root) for file in sources if file.suffix in (".h", ".cc")}
    uses = {
        str(file.relative_to(root)): sorted({str(it.relative_to(root)) for it in used})
        for file, used in sorted((python | cpp).items())
    }
    for name, used in uses.items():
        if (layer := layer_of(name)) is None:
            yield f"{name} is in no layer. Move it, or add its folder to LAYERS"
            continue
        for other in used:
            if (layer_of(other) or 0) < layer:
                yield f"{name} uses {other}, which is in a layer above it"
        has_torch = re.search(
            r"^#include <(ATen|c10|torch)/", (root / name).read_text(), re.MULTILINE
        )
        if has_torch and not name.startswith(MAY_USE_LIBTORCH):
            yield f"{name} includes LibTorch, which the core must do without"
    yield from name_clashes(root, cpp)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield f"these files use each other in a circle: {', '.join(error.args[1][1:])}"


if __name__ == "__main__":
    sys.exit("\n".join(complaints(Path(sys.argv[1]).resolve())) or 0)
