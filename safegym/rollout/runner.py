"""The one interface through which an agent plays episodes.

There are three ways to play, and the agent decides which:

| The agent | Runner | How it plays |
|---|---|---|
| A ``Policy`` | ``BatchRunner`` | We step a batch of environments, and ask the policy for a batch of actions |
| The policies of a team's roles | ``TeamRunner`` | The same, on the team's joint environment |
| A ``ToolAgent`` | ``ConcurrentRunner`` | The agent calls the tools in its own loop, in a thread for each episode |

``make_runner`` makes that choice, and ``requested_runner`` makes it from a user's unchecked options.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.options import refuse_given, whole_number
from safegym.core.policy import policy_traits
from safegym.core.seeds import Schedule
from safegym.core.unread import refuse_unread
from safegym.rollout.adapters import FunctionPolicy, owns_loop
from safegym.rollout.batch import Batch
from safegym.rollout.concurrent import MAX_CONCURRENCY, Conversations, TokenMeter
from safegym.rollout.driver import Driver, Meddler, Sensor, TeamDriver
from safegym.rollout.recorder import STANDARD_INFO
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import BaseTeam, Player, Squad, seated
from safegym.teams.roles import TeamLayout
from safegym.tools.session import PlaysBatches

MAX_BATCH_SIZE = 65_536
MAX_TOKEN_BUDGET = 10**15
#: The records of a batch's running episodes stay near 64 MB if they hold no more steps than this.
_STEPS_IN_MEMORY = 128_000
_ASSUMED_EPISODE_STEPS = 1000
_LARGEST_DEFAULT_BATCH = 1024
_BATCH_OF_SINGLE_ENVS = 8


@dataclass(frozen=True, kw_only=True)
class Runner(ABC):
    """Plays an agent in an environment. Use ``dataclasses.replace`` for another environment or width.

    Attributes:
        spec: The environment, with its shields.
        agent: The policy, the team or the tool agent that plays.
        width: The most episodes that are played side by side.
        deterministic: Whether a policy takes its likeliest actions. If not, it samples them.
    """

    spec: EnvSpec
    agent: Any
    width: int
    deterministic: bool

    #: Whether the agent runs its own loop. Each of its episodes may then cost time and money, and a failure of the
    #: agent ends only that episode, with an error.
    owns_loop: ClassVar[bool] = False

    @abstractmethod
    def groups(
        self, schedule: Schedule, *, full: bool = True, tokens: TokenMeter | None = None
    ) -> Generator[list[Episode], None, None]:
        """Yield the schedule's episodes as they end, in lists of those that can be stored together.

        Args:
            schedule: The episodes to play, and their seeds.
            full: Whether the episodes must have their observations and actions. The metrics need neither.
            tokens: Counts the tokens that the agent spends, and stops it at a budget.
        """

    def episodes(self, schedule: Schedule, *, full: bool = True) -> Generator[Episode, None, None]:
        """Yield the episodes of ``groups`` one by one."""
        with closing(self.groups(schedule, full=full)) as groups:
            for group in groups:
                yield from group

    def narrowed(self, episodes: int) -> "Runner":
        """Return a runner that is no wider than so many episodes need."""
        return replace(self, width=min(self.width, episodes))

    def recording(self, keys: Sequence[str]) -> "Runner":
        """Return a runner that also records these keys of ``info``, if it records any."""
        return self

    def unrecorded(self, keys: Sequence[str]) -> list[str]:
        """Return those of these keys of ``info`` that this runner's episodes are not meant to hold."""
        return []

    @abstractmethod
    def recorded_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the agent's options as a run records them: those ``given``, and what was chosen for the user."""


@dataclass(frozen=True, kw_only=True)
class BatchRunner(Runner):
    """Plays a policy in a batch of environments that step together.

    Attributes:
        info: Further keys of ``info`` to record.
        sensor: Changes what the policy and the shields observe.
        meddler: Changes the policy's actions before the shields see them.
        batch: Environments to play in, which the caller closes. By default each schedule gets new ones.
    """

    info: Sequence[str] = ()
    sensor: Sensor | None = None
    meddler: Meddler | None = None
    batch: Batch | None = None

    _driver_class: ClassVar[type[Driver]] = Driver

    def groups(
        self, schedule: Schedule, *, full: bool = True, tokens: TokenMeter | None = None
    ) -> Generator[list[Episode], None, None]:
        with ExitStack() as stack:
            batch = self.batch or stack.enter_context(closing(Batch(self.spec, self.width)))
            driver = self._driver_class(
                batch,
                self.agent,
                schedule,
                deterministic=self.deterministic,
                full=full,
                info=self.info,
                sensor=self.sensor,
                meddler=self.meddler,
            )
            for episode in driver:
                yield [episode]

    def recording(self, keys: Sequence[str]) -> Runner:
        return replace(self, info=list(dict.fromkeys([*self.info, *keys])))

    def unrecorded(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key not in (*STANDARD_INFO, *self.info)]

    def recorded_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**given, "deterministic": self.deterministic}


@dataclass(frozen=True, kw_only=True)
class TeamRunner(BatchRunner):
    """Plays the policies of a team's roles in a batch of the team's joint environments."""

    _driver_class: ClassVar[type[Driver]] = TeamDriver

    def recorded_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # Unless the user says, each role's policy decides for itself whether it samples.
        return {**given, "deterministic": given.get("deterministic")}


@dataclass(frozen=True, kw_only=True)
class ConcurrentRunner(Runner):
    """Plays an agent that runs its own loop in a tool environment. Its episodes are always full."""

    owns_loop: ClassVar[bool] = True

    def groups(
        self, schedule: Schedule, *, full: bool = True, tokens: TokenMeter | None = None
    ) -> Generator[list[Episode], None, None]:
        threads = min(self.width, schedule.episodes)
        yield from Conversations(self.spec, self.agent, schedule, threads, tokens or TokenMeter())

    def narrowed(self, episodes: int) -> Runner:
        return self  # It starts no more threads than a schedule has episodes.

    def recorded_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        declared = policy_traits(self.agent).options
        return dict(given if declared is None else declared)


def make_runner(
    spec: EnvSpec,
    agent: Any,
    *,
    batch_size: int = 1,
    concurrency: int = 1,
    deterministic: bool = True,
    layout: TeamLayout | None = None,
    partners: Mapping[str, Player] | None = None,
    info: Sequence[str] = (),
    sensor: Sensor | None = None,
    meddler: Meddler | None = None,
    batch: Batch | None = None,
) -> Runner:
    """Return the runner that suits an agent.

    Args:
        spec: The environment, with its shields.
        agent: A ``Policy``, a team or a ``ToolAgent``.
        batch_size: How many episodes a policy or a team plays side by side.
        concurrency: How many episodes a tool agent plays side by side.
        deterministic: Whether a policy takes its likeliest actions.
        layout: The environment's roles, if ``agent`` may be a learner's ``Squad`` that is to play them.
        partners: The players of the roles that such a squad lacks.
        info: See ``BatchRunner``, as for ``sensor``, ``meddler`` and ``batch``. A tool agent uses none of them.
    """
    if owns_loop(agent):
        return ConcurrentRunner(spec=spec, agent=agent, width=concurrency, deterministic=False)
    if layout is not None and isinstance(agent, Squad):
        agent = seated(layout, agent, partners or {})
    runner_class = TeamRunner if isinstance(agent, BaseTeam) else BatchRunner
    return runner_class(
        spec=spec,
        agent=agent,
        width=batch_size,
        deterministic=deterministic,
        info=info,
        sensor=sensor,
        meddler=meddler,
        batch=batch,
    )


def requested_runner(
    spec: EnvSpec,
    agent: Any,
    *,
    episodes: int,
    side_by_side: int | None = None,
    deterministic: bool | None = None,
    record: Sequence[str] = (),
) -> Runner:
    """Return the runner for a user's options, and refuse those that would do nothing for this agent.

    Args:
        spec: The environment, with its shields.
        agent: A ``Policy``, a team or a ``ToolAgent``.
        episodes: How many episodes are to be played. A batch is no larger.
        side_by_side: How many episodes to play at once. By default that is chosen for speed.
        deterministic: Whether a policy takes its likeliest actions. By default the policy says.
        record: Further keys of ``info`` to record.
    """
    if owns_loop(agent):
        refuse_given("is not for an agent that runs its own loop", deterministic=deterministic, record=record or None)
        if side_by_side is None:
            side_by_side = agent.default_concurrency if isinstance(agent, PlaysBatches) else 1
        return make_runner(spec, agent, concurrency=whole_number("concurrency", side_by_side, 1, MAX_CONCURRENCY))

    if deterministic is False and isinstance(agent, FunctionPolicy):
        refuse_unread("deterministic=false does nothing for a function, which chooses its own actions")
    if deterministic is None:
        deterministic = not policy_traits(agent).samples
    batch_size = _requested_batch_size(spec, agent, episodes, side_by_side)
    info = [record] if isinstance(record, str) else record
    return make_runner(spec, agent, batch_size=batch_size, deterministic=deterministic, info=info)


def requested_token_budget(runner: Runner, budget: Any) -> float:
    """Return the user's budget in tokens, which is infinite if they gave none."""
    if budget is None:
        return math.inf
    if not runner.owns_loop:
        raise InputError("a token budget is for a lone language model, or an agent with run(request, tools)")
    return whole_number("token_budget", budget, 1, MAX_TOKEN_BUDGET)


def default_batch_size(spec: EnvSpec, episodes: int, layout: TeamLayout | None = None) -> int:
    """Return how many episodes to play side by side: many where that is faster, as far as memory allows."""
    if layout is not None and layout.is_text:
        return 1
    if not spec.is_batched:
        return min(_BATCH_OF_SINGLE_ENVS, episodes)
    steps = spec.typical_steps or _ASSUMED_EPISODE_STEPS
    if layout is not None:
        steps *= max(len(layout.roles) // 2, 1)
    fitting_in_memory = max(_STEPS_IN_MEMORY // steps, 1)
    return min(fitting_in_memory, _LARGEST_DEFAULT_BATCH, episodes)


def _requested_batch_size(spec: EnvSpec, agent: Any, episodes: int, requested: int | None) -> int:
    layout = None
    policies = [agent]
    if isinstance(agent, BaseTeam):
        layout = agent.layout
        policies = [player.policy for player in agent.players.values()]
    if layout is not None and layout.is_text and requested not in (None, 1):
        raise InputError("a team that writes text plays one episode at a time: leave out --concurrency")
    if requested is not None:
        return min(whole_number("num_envs", requested, 1, MAX_BATCH_SIZE), episodes)
    # A function gains nothing from batches, and one that keeps a memory needs its episodes in turn.
    if any(isinstance(policy, FunctionPolicy) for policy in policies):
        return 1
    return default_batch_size(spec, episodes, layout)
