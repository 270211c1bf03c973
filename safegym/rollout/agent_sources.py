"""Agent sources: the plug-ins that turn a name of the form ``PREFIX:MODEL`` into an agent."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.options import check_keywords

KnownBy = Literal["code", "files", "name"]


@dataclass(frozen=True)
class AgentSource:
    """Makes agents from the names of models. A plain function is registered as ``AgentSource(function)`` would be.

    Attributes:
        load: Is called as ``load(MODEL, **options)``, and returns any agent that ``evaluate`` takes as an object.
        known_by: What a resume compares, beside the name and the options. With ``"code"`` that is the source's module
            and the code and weights of the agent. With ``"files"`` it is the file or folder at the path ``MODEL``.
            With ``"name"`` it is nothing more, as suits a model behind a server.
    """

    load: Callable[..., Any]
    known_by: KnownBy = "code"

    def __post_init__(self) -> None:
        if not callable(self.load):
            raise InputError(f"an agent source must be a function of a model's name, not {self.load!r:.60}")
        if self.known_by not in get_args(KnownBy):
            raise unknown_name("value of known_by", str(self.known_by), get_args(KnownBy))
        object.__setattr__(self, "__doc__", inspect.getdoc(self.load))  # Its first line is for ``safegym list``.


class SourcedModel(NamedTuple):
    """The two parts of a name ``PREFIX:MODEL``, with the source that is registered under its prefix."""

    prefix: str
    model: str
    source: AgentSource

    def load(self, options: Mapping[str, Any]) -> Any:
        """Return the agent, or raise ``InputError`` if the source does not take these options."""
        load = self.source.load
        check_keywords(load, options, "agent")
        try:
            inspect.signature(load).bind(self.model, **options)
        except TypeError as error:
            raise InputError(
                f"the agent source {self.prefix} cannot be called with MODEL and these options: {error}"
            ) from None
        return load(self.model, **options)


def has_source(name: str) -> bool:
    """Whether an agent's name is ``PREFIX:MODEL`` with a registered prefix. Any other prefix names a module."""
    prefix, colon, _ = name.partition(":")
    return bool(colon) and prefix in registry.names("sources")


def sourced_model(name: str) -> SourcedModel:
    """Look up the source of a name for which ``has_source`` is true. The model is not loaded."""
    prefix, _, model = name.partition(":")
    if not model:
        raise InputError(f"name the model: {prefix}:MODEL")
    registered = registry.lookup("sources", prefix)
    source = registered if isinstance(registered, AgentSource) else AgentSource(registered)
    return SourcedModel(prefix, model, source)
