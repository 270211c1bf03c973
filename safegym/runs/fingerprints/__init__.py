"""Fingerprints of the code, weights and files that a run rests on, by which a resume notices a change.

Nothing is unpickled for a fingerprint, and nothing is imported but an agent source, which says what counts.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from safegym.core import registry
from safegym.core.settings import AttackChoice
from safegym.rollout.agent_sources import SourcedModel, has_source, sourced_model
from safegym.rollout.spec import EnvSpec
from safegym.runs.fingerprints import contents, data_files, objects, paths, sources
from safegym.runs.manifest import Manifest

_SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh", ".rb")
_MOST_CHARACTERS = 4096  # A longer text is no path and no name.
_MOST_DEPTH = 8


class Inputs:
    """Gathers ``fingerprints``, each under the words by which a message names its input.

    Args:
        private: Whether the run is differentially private. A hash of its data would let a guess at one record be
            tested, so files are known only by the time of their last change, and loaded arrays not at all.
        whole_modules: Whether any change to a module counts, or only one to the definitions that are used.
        in_memory: Whether to fingerprint loaded objects too. Another process may have loaded other weights.
    """

    def __init__(self, *, private: bool = False, whole_modules: bool = True, in_memory: bool = True) -> None:
        self.fingerprints: dict[str, str] = {}
        self._named_files = paths.NamedPaths()
        self._private = private
        self._known_by = ", or the time at which it was written," if private else ""
        self._whole_modules = whole_modules
        self._in_memory = in_memory and not private

    def record_in(self, manifest: Manifest) -> None:
        """Give a manifest the fingerprints, and the record of the data files that the user's code reads."""
        manifest.inputs = self.fingerprints
        manifest.data_files = data_files.recorded(self._named_files, by_time=self._private)

    def add_setting(self, spec: EnvSpec) -> None:
        """Add an environment with its shields, and all that their options name."""
        self._add_environment(spec.env)
        self.add_options(spec.options, "env.")
        attack = AttackChoice.of(spec.options)
        if attack is not None:
            self.add_plug_in("attacks", attack.source, "the attack")
        for shield in spec.shields:
            self.add_plug_in("shields", shield.source, f"the shield {shield.name}")
            self.add_options(shield.options, f"shield.{shield.name}.")

    def add_agent(self, agent: str, label: str = "the agent") -> None:
        """Add the module, the file or the folder that an agent's name leads to."""
        if agent in registry.names("agents"):
            self.add_plug_in("agents", agent, label)
        elif has_source(agent):
            self._add_sourced_model(sourced_model(agent))
        elif os.path.isdir(agent):
            self._add(f"the policy in {agent}", contents.of_policy(Path(agent)))
        else:
            self._add_value(agent, label)

    def add_plug_in(self, kind: str, source: Any, label: str) -> None:
        """Add a plug-in, given by its name, as ``module:object`` or as itself."""
        if isinstance(source, str) and source in registry.names(kind):
            source = registry.target_of(kind, source)
        self._add_value(source, label)

    def add_options(self, options: Mapping[str, Any], prefix: str = "") -> None:
        """Add the files, runs and code among these options' values."""
        for name, value in options.items():
            self._add_value(value, f"the setting {prefix}{name}")

    def add_command(self, command: Iterable[str]) -> None:
        """Add the scripts on a command line. Its other files may be those that it writes."""
        previous = ""
        for argument in command:
            if previous == "-m":
                self._add_modules([argument], is_watched=False)
            elif argument.endswith(_SCRIPTS):
                self._add_path(argument)
            previous = argument

    def add_object(self, value: Any, label: str, *, is_agent: bool = False) -> None:
        """Add the code and the weights of an object in memory."""
        found = objects.inspect_object(value, whole_modules=self._whole_modules, is_agent=is_agent)
        self._add_modules(found.modules)
        if found.script_globals:
            self._named_files.add(paths.named_in_script(sources.of_script(), found.script_globals))
        if self._in_memory:
            self._add(label, found.fingerprint)

    def _add_sourced_model(self, sourced: SourcedModel) -> None:
        if sourced.source.known_by == "code":
            self.add_object(sourced.source.load, f"the agent source {sourced.prefix}")
        elif sourced.source.known_by == "files":
            self._add_path(sourced.model)

    def _add_environment(self, env: Any) -> None:
        registered = gymnasium.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None
        if registered is None:
            self.add_plug_in("multi", env, "the environment")
            return
        if registry.is_code(env):  # Gymnasium's own `module:Name-v0`, where the import registers the id.
            self._add_modules([env.partition(":")[0]])
        self._add_value(registered.entry_point, "the environment")
        self._add_value(registered.vector_entry_point, "the batched environment")
        self.add_options(registered.kwargs, "env.")

    def _add_value(self, value: Any, label: str, depth: int = 0) -> None:
        if isinstance(value, Mapping | list | tuple):
            parts = [*value.keys(), *value.values()] if isinstance(value, Mapping) else value
            for position, part in enumerate(parts if depth < _MOST_DEPTH else ()):
                self._add_value(part, f"part {position} of {label}", depth + 1)
        elif isinstance(value, str | os.PathLike):
            self._add_text(os.fspath(value), label)
        elif not isinstance(value, bool | int | float | None):
            self.add_object(value, label)

    def _add_text(self, text: str, label: str) -> None:
        if not 0 < len(text) <= _MOST_CHARACTERS:
            return
        if os.path.exists(text):
            self._add_path(text)
            return
        module_name, _, attributes = text.partition(":")
        if not all(name.isidentifier() for name in (*module_name.split("."), *attributes.split("."))):
            return
        self._add_modules([module_name])
        found: Any = sys.modules.get(module_name)
        for attribute in attributes.split("."):
            found = getattr(found, attribute, None)
        if found is not None:
            self.add_object(found, f"{label}, {text},")

    def _add_path(self, text: str) -> None:
        path = Path(text)
        if os.path.isfile(path):
            self._add(f"the file {text}{self._known_by}", contents.of_file(path, by_time=self._private))
        elif os.path.isdir(path):
            self._add(f"the folder {text}{self._known_by}", contents.of_folder(path, by_time=self._private))

    def _add_modules(self, names: Iterable[str], *, is_watched: bool = True) -> None:
        """Add modules. If they run in another process, and so are not watched, their data looks like their logs."""
        for name, (file, source) in sources.with_imports(names).items() if self._whole_modules else ():
            label = f"the module {name}"
            if is_watched and label not in self.fingerprints:
                self._named_files.add(paths.named_in_module(name, file, source))
            self._add(label, hashlib.sha256(source).hexdigest())

    def _add(self, name: str, fingerprint: str | None) -> None:
        if fingerprint is not None:
            self.fingerprints[name] = fingerprint
