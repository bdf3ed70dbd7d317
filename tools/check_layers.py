"""Checks that each folder uses only those below it, that no files use each other in a circle, that
no private function shares its name, and that only _upstream/ has private names of other libraries.

docs/internals/architecture.md explains the layers.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

# From the top down. A file belongs to the longest that its path starts with.
LAYERS = [
    "python_shim/torchcairn/integrations/vllm.py",
    "python_shim/_torchcairn_vllm.py",
    "python_shim/torchcairn/integrations/",
    "python_shim/torchcairn/__init__.py",
    *(
        f"python_shim/torchcairn/{name}/"
        for name in ("_api", "_formats", "_state/kinds", "_state", "_upstream", "_native")
    ),
    "python_shim/torchcairn/_upstream/bindings.py",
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
MAY_USE_PRIVATE_NAMES = (
    "python_shim/torchcairn/_upstream/",
    "python_shim/_torchcairn_vllm.py",  # It patches vLLM without importing the package.
    "python_shim/torchcairn/integrations/",  # Subclasses override private methods, and use ours.
)
NOT_PRIVATE = {
    *("_asdict", "_fields", "_replace"),  # A named tuple's public names.
    *("_attributes", "_conditions", "_engine", "_inner", "_pass", "_seed_sequence"),  # Annexes.
    "_state",  # The stored child of a registered value.
    *("_is_", "_rank"),  # Patterns for the attributes of any object.
}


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


def names_defined_in(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_private_names(file: Path, imported: Iterable[Path]) -> Iterator[tuple[int, str]]:
    """With their lines. A name is no foreign one if the file or one of its imports defines it."""
    own = NOT_PRIVATE.union(*map(names_defined_in, (file, *imported)))
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Attribute(owner, name) if ast.unparse(owner) not in ("self", "torchcairn"):
                paths = [name]
            case ast.Constant(str(text)) if re.fullmatch(r"\w[\w.]*", text):  # As for getattr().
                paths = [text]
            case ast.ImportFrom(str(module), aliases, 0):
                paths = [f"{module}.{it.name}" for it in aliases]
            case ast.Import(aliases):
                paths = [it.name for it in aliases]
            case _:
                continue
        for path in paths:
            is_private = re.search(r"(^|\.)_[a-zA-Z]", path) and path not in own
            if is_private and not path.lstrip("_").startswith("torchcairn"):
                yield node.lineno, path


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
    layer = max(filter(name.startswith, LAYERS), key=len, default=None)
    return None if layer is None else LAYERS.index(layer)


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
        if name.endswith(".py") and not name.startswith(MAY_USE_PRIVATE_NAMES):
            for line, private in foreign_private_names(root / name, (root / it for it in used)):
                yield f"{name}:{line} uses {private}, a private name. Move that into _upstream/"
    yield from name_clashes(root, cpp)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield f"these files use each other in a circle: {', '.join(error.args[1][1:])}"


if __name__ == "__main__":
    sys.exit("\n".join(complaints(Path(sys.argv[1]).resolve())) or 0)
