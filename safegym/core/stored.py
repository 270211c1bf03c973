"""How a shield or an evaluator opens a run or an agent that its options name. The workflows do the reading."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from safegym.core import registry

if TYPE_CHECKING:
    from safegym.core.episode import Episode
    from safegym.core.policy import Policy


class Library(Protocol):
    def episodes(self, run: Any) -> Iterator["Episode"]: ...

    def fingerprint(self, run: Any) -> str:
        """It changes when the run's contents do."""

    def setting(self, run: Any) -> tuple[str, dict[str, Any], list[str]]:
        """The environment, its options as they are stored and the shields: of a run, or of an ``EnvSpec``."""

    def policy(
        self,
        agent: Any,
        observation_space: Any,
        action_space: Any,
        *,
        setting: str = "SETTING",
        env_options: Mapping[str, Any] | None = None,
    ) -> "Policy":
        """Return the policy of an agent, or of a table of ``"agent"`` and that agent's options.

        Args:
            setting: The setting that named it, such as ``shield.ood.fallback``, for the advice in an error.
            env_options: Those of the environment, if they are known.
        """


_provider: list[str] = []


def provide(target: str) -> None:
    _provider[:] = [target]


def library() -> Library:
    return registry.import_object(_provider[0])()
