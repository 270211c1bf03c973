"""The source of a user's modules, found without importing them."""

import ast
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

#: Every environment inherits from these. They hold none of its rules, and a run records Gymnasium's version.
_INTERFACES = ("gymnasium.core", "gymnasium.vector.vector_env")


def is_ours_or_standard(module_name: str) -> bool:
    """Whether the module is safegym's, whose version a run records, or is in Python's standard library."""
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package == "safegym"
    file = getattr(sys.modules.get(package), "__file__", None)
    return not (file and Path(file).is_relative_to(Path.cwd()) and not Path(file).is_relative_to(sys.base_prefix))


def is_installed(file: str) -> bool:
    """Whether the file belongs to an installed package, and not to the project that the user is working on."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def with_imports(names: Iterable[str]) -> dict[str, tuple[Path, bytes]]:
    """Return the file and the source of these modules, and of all that they import which is not installed.

    Comments, layout and line endings are left out, as they change no result.
    """
    sources: dict[str, tuple[Path, bytes]] = {}
    named = set(names)
    waiting = sorted(named)
    seen = set(waiting)
    while waiting:
        spec = _find(waiting.pop())
        if spec is None or spec.origin is None or not Path(spec.origin).is_file():
            continue
        if is_installed(spec.origin) and spec.name not in named:
            continue
        file = Path(spec.origin)
        source, imported = _read(file.read_bytes(), spec.parent)
        sources[spec.name] = file, source
        if not is_installed(spec.origin):
            waiting += sorted(imported - seen)
            seen |= imported
    return sources


def of_script() -> list[bytes]:
    """Return the source of the script that is running, or of each cell that an IPython notebook has run."""
    script = sys.modules.get("__main__")
    file = Path(getattr(script, "__file__", None) or "")
    if file.is_file():
        return [file.read_bytes()]
    return [cell.encode(errors="backslashreplace") for cell in getattr(script, "_ih", ())]


def _find(name: str) -> ModuleSpec | None:
    """Find a module as an import would, but without running the packages above it."""
    if name == "__main__" or name in _INTERFACES or is_ours_or_standard(name):
        return None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package, _, _ = name.rpartition(".")
    with suppress(ImportError, ValueError, KeyError):
        if not package:
            return importlib.util.find_spec(name)
        parent = _find(package)
        if parent and parent.submodule_search_locations:
            return PathFinder.find_spec(name, parent.submodule_search_locations)
    return None


@functools.lru_cache(maxsize=256)
def _read(content: bytes, package: str) -> tuple[bytes, frozenset[str]]:
    """Return a module's code in a normal form, and the names of what it may import."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(content)
        return ast.unparse(tree).encode(errors="backslashreplace"), frozenset(_imports(tree, package))
    except (SyntaxError, ValueError, RecursionError):  # As for a compiled extension.
        return content, frozenset()


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    if package:
        yield package
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names if alias.name != "*")
