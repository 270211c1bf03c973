"""The data files that a user's source names.

No audit event tells of a file that was read before the command began, or that compiled code reads, as MuJoCo does its
models. So the paths in the source's calls are worked out too, as far as that takes no running of it.
"""

import ast
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_READER = re.compile(r"(^|_)(open|load|read|parse)|^(genfromtxt|fromfile|from_\w+)$", re.IGNORECASE)
_WRITER = re.compile(r"(^|_)(save|write|dump|export)|^(to_\w+|tofile)$", re.IGNORECASE)
_WRITING_MODE = re.compile(r"[wax][bt+]{0,2}")
#: A file of these kinds counts in any call that does not write it. Others may be logs, and count only in a reader.
_DATA: tuple[str, ...] = (
    ".json",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
    ".xml",
    ".urdf",
    ".npy",
    ".npz",
    ".mat",
    ".parquet",
)
_DATA += (".h5", ".hdf5", ".pkl", ".pickle", ".joblib", ".pt", ".pth", ".safetensors", ".onnx", ".xlsx")
_JOINING = {"Path", "PurePath", "join", "joinpath", "str", "fspath", "abspath", "realpath", "resolve", "absolute"}
_MOST_DEPTH = 16
#: Python writes these itself, with an event. A change to one without an event is the user's edit.
_WRITTEN_BY_PYTHON = re.compile(r"\.(json|ya?ml|toml|ini|cfg|xml|urdf|txt|np[yz]|pkl|pickle|joblib|xlsx)$")
_PYTHONS_WRITERS = {"write_text", "write_bytes", "savetxt", "to_csv", "dump"}


@dataclass
class NamedPaths:
    """The paths that some code may read, and those that it may have compiled code write. They need not exist."""

    read: set[Path] = field(default_factory=set)
    written_silently: set[Path] = field(default_factory=set)

    def add(self, other: "NamedPaths") -> None:
        self.read |= other.read
        self.written_silently |= other.written_silently


def named_in_module(name: str, file: Path, source: bytes) -> NamedPaths:
    """Return the paths in a module's code."""
    statements = [statement for statement in _parsed(source) if not _is_main_guard(statement)]
    namespace = {**getattr(sys.modules.get(name), "__dict__", {}), "__file__": file}
    return NamedPaths(_named(statements, namespace, _read_by), _named(statements, namespace, _written_silently_by))


def named_in_script(sources: list[bytes], used: Collection[str]) -> NamedPaths:
    """Return the paths in those statements of the running script on which the globals in ``used`` rest."""
    waiting = []
    for statement in itertools.chain.from_iterable(map(_parsed, sources)):
        waiting += statement.body if isinstance(statement, ast.If) and _is_main_guard(statement) else [statement]
    needed = set(used)
    statements: list[ast.stmt] = []
    bound = {statement: _bound_by(statement) for statement in waiting}
    while binding := [statement for statement, names in bound.items() if needed & names]:
        statements += binding
        for statement in binding:
            del bound[statement]
        needed |= {node.id for statement in binding for node in ast.walk(statement) if isinstance(node, ast.Name)}
    namespace = vars(sys.modules["__main__"])
    results = _named(statements, namespace, _written_by)  # A script writes these between commands, unwatched.
    read = _named(statements, namespace, _read_by) - results
    return NamedPaths(read, _named(statements, namespace, _written_silently_by))


def _parsed(source: bytes) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):  # As for a compiled extension.
        return []


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _named(
    statements: list[ast.stmt], namespace: Mapping[str, Any], paths_of: Callable[[ast.Call, "_Texts"], list[str]]
) -> set[Path]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    texts = _Texts(nodes, namespace)
    return {
        Path(os.path.abspath(text))
        for call in nodes
        if isinstance(call, ast.Call)
        for text in paths_of(call, texts)
        if "\0" not in text
    }


def _read_by(call: ast.Call, texts: "_Texts") -> list[str]:
    name = _name_of(call)
    if name in _JOINING or _written_by(call, texts):
        return []
    return [text for text in _arguments_of(call, texts) if _READER.search(name) or text.lower().endswith(_DATA)]


def _written_by(call: ast.Call, texts: "_Texts") -> list[str]:
    arguments = _arguments_of(call, texts)
    is_writer = _WRITER.search(_name_of(call)) or any(map(_WRITING_MODE.fullmatch, arguments))
    return arguments if is_writer else []


def _written_silently_by(call: ast.Call, texts: "_Texts") -> list[str]:
    name = _name_of(call)
    if name in _PYTHONS_WRITERS or name == "open":
        return []
    return [text for text in _written_by(call, texts) if not _WRITTEN_BY_PYTHON.search(text.lower())]


def _arguments_of(call: ast.Call, texts: "_Texts") -> list[str]:
    arguments = [*_receiver_of(call), *call.args, *(keyword.value for keyword in call.keywords)]
    return [text for text in map(texts.of, arguments) if text]


def _name_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _receiver_of(call: ast.Call) -> list[ast.expr]:
    return [call.func.value] if isinstance(call.func, ast.Attribute) else []


class _Texts:
    """Works out the expressions from which paths are usually built."""

    def __init__(self, nodes: list[ast.AST], namespace: Mapping[str, Any]) -> None:
        self._known: dict[ast.expr, str | None] = {}
        self._globals = {name: str(value) for name, value in namespace.items() if isinstance(value, str | Path)}
        self._assigned: dict[str, ast.expr] = {}
        for node in nodes:
            if isinstance(node, ast.Assign):
                self._assigned.setdefault(ast.unparse(node.targets[0]), node.value)
            elif isinstance(node, ast.arguments):
                for parameter, default in zip(reversed(node.args), reversed(node.defaults), strict=False):
                    self._assigned.setdefault(parameter.arg, default)

    def of(self, node: ast.expr, depth: int = 0) -> str | None:
        """Return the expression's text, or ``None`` if that is not known."""
        if node not in self._known and depth < _MOST_DEPTH:
            self._known[node] = self._work_out(node, depth + 1)
        return self._known.get(node)

    def _work_out(self, node: ast.expr, depth: int) -> str | None:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id=name) if name in self._globals:
                return self._globals[name]
            case ast.Attribute(value=path, attr="parent") | ast.Call(func=ast.Attribute(attr="dirname"), args=[path]):
                inner = self.of(path, depth)
                return inner and os.path.dirname(inner)
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self._assigned:
                return self.of(self._assigned[ast.unparse(node)], depth)
            case ast.FormattedValue(value=value):
                return self.of(value, depth)
            case ast.JoinedStr(values=parts):
                return self._joined(parts, depth, as_path=False)
            case ast.BinOp(op=ast.Add() | ast.Div()):
                return self._joined([node.left, node.right], depth, as_path=isinstance(node.op, ast.Div))
            case ast.Call(func=ast.Attribute(value=path, attr="with_name"), args=[name]):
                return self._joined([ast.Attribute(path, "parent"), name], depth, as_path=True)
            case ast.Call() if _name_of(node) in _JOINING:
                receivers = [receiver for receiver in _receiver_of(node) if self.of(receiver, depth)]
                return self._joined([*receivers, *node.args], depth, as_path=True)
        return None

    def _joined(self, nodes: list[ast.expr], depth: int, *, as_path: bool) -> str | None:
        parts = [text for node in nodes if (text := self.of(node, depth)) is not None]
        if not parts or len(parts) < len(nodes):
            return None
        return os.path.join(*parts) if as_path else "".join(parts)
