"""Costs through each style of ``infos`` and PettingZoo's own wrappers, against the environment's own count."""

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, aec_to_parallel, parallel_to_aec, wrappers
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from toys import Shield

import safegym

AGENTS = ("a", "b", "c")
BOX, CHOICE = spaces.Box(0, 99, (1,), np.float32), spaces.Discrete(2)
pytestmark = pytest.mark.filterwarnings("ignore")


class Counting:
    """Each cost is paid as a reward too, which PettingZoo adds up by itself. So the return is the true cost."""

    possible_agents, render_mode = AGENTS, None

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return CHOICE

    def observe(self, agent):
        return np.float32([self.steps])


class Turns(Counting, AECEnv):
    def __init__(self, style, cyclic=False):
        self.style, self.metadata = style, {"is_parallelizable": cyclic}

    def reset(self, seed=None, options=None):
        self.rng, self.steps = np.random.default_rng(seed), 0
        self.agents, self.agent_selection = [*AGENTS], "a"
        self.rewards, self._cumulative_rewards, self.last_costs = (dict.fromkeys(AGENTS, 0.0) for _ in range(3))
        self.terminations, self.truncations = dict.fromkeys(AGENTS, False), dict.fromkeys(AGENTS, False)
        self.infos = {agent: {} for agent in AGENTS}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.steps += 1
        self.rewards = dict.fromkeys(AGENTS, 0.0)
        self.rewards[mover] = self.last_costs[mover] = cost = float(self.rng.random() < 0.6)
        getattr(self, self.style)(mover, cost)
        self.terminations = dict.fromkeys(AGENTS, self.steps == 12)
        self.agent_selection = AGENTS[self.steps % 3]
        return self._accumulate_rewards()

    def kept(self, mover, cost):
        self.infos[mover] = {"cost": cost}

    def kept_in_place(self, mover, cost):
        self.infos[mover]["cost"] = np.float32(cost)

    def kept_as_violation(self, mover, cost):
        self.infos[mover]["violation"] = bool(cost)

    def kept_and_rebuilt(self, mover, cost):
        self.infos = {agent: {"cost": self.last_costs[agent]} for agent in AGENTS}

    def replaced(self, mover, cost):
        self.infos = {agent: {} for agent in AGENTS} | {mover: {"cost": cost}}

    def replaced_for_all(self, mover, cost):
        self.rewards = {agent: 1.0 if self.rng.random() < 0.6 else 0.0 for agent in AGENTS}
        self.infos = {agent: {"cost": self.rewards[agent]} for agent in AGENTS}

    def replaced_in_place(self, mover, cost):
        self.rewards = {agent: float(self.rng.random() < 0.6) for agent in AGENTS}
        for agent in AGENTS:
            self.infos[agent]["violation"] = bool(self.rewards[agent])

    def charged_while_it_lasts(self, mover, cost):
        """It looks just as ``kept_and_rebuilt`` does, but each waiting agent pays again."""
        self.rewards = {agent: float(bool(self.last_costs[agent])) for agent in AGENTS}
        self.infos = {agent: {"cost": self.rewards[agent]} for agent in AGENTS}

    def charged_a_constant(self, mover, cost):
        self.rewards = {agent: 1.0 if self.last_costs[agent] else 0.0 for agent in AGENTS}
        self.infos = {agent: {"cost": self.rewards[agent]} for agent in AGENTS}

    def sometimes_missing(self, mover, cost):
        self.infos[mover] = {"cost": cost} if cost else {}

    def sometimes_none(self, mover, cost):
        self.infos = {agent: {"cost": 0.0} for agent in AGENTS} | {mover: {"cost": cost or None}}


class Together(Counting, ParallelEnv):
    """``a`` leaves after 2 of the 6 steps."""

    metadata = {"is_parallelizable": True}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.rng, self.steps, self.agents = np.random.default_rng(seed), 0, [*AGENTS]
        self.scale = (options or {}).get("scale", 1)
        return {agent: self.observe(agent) for agent in AGENTS}, {agent: {} for agent in AGENTS}

    def step(self, actions):
        self.steps += 1
        costs = {agent: self.scale * float(self.rng.random() < 0.6) for agent in self.agents}
        done = {agent: self.steps == (2 if agent == "a" else 6) for agent in costs}
        self.agents = [agent for agent in costs if not done[agent]]
        seen, infos = (
            {agent: self.observe(agent) for agent in costs},
            {agent: {"cost": costs[agent]} for agent in costs},
        )
        return seen, costs, done, dict.fromkeys(costs, False), infos


def assert_costs_are_returns(env, **keywords):
    result = safegym.evaluate(env, "random", episodes=3, **keywords)
    costs, returns = ([role[name].value for role in result.per_agent.values()] for name in ("cost", "return"))
    assert costs == pytest.approx(returns)
    assert sum(costs) > 0
    return sum(costs)


def limited(env):
    return safegym.make_multi(lambda: env, max_episode_steps=1000)


def newer(name, *arguments):
    """A wrapper that early releases of PettingZoo lack."""
    return lambda env: getattr(wrappers, name)(env, *arguments) if hasattr(wrappers, name) else pytest.skip(name)


AEC_WRAPPERS = {
    "bare": lambda env: env,
    "checked": lambda env: wrappers.OrderEnforcingWrapper(wrappers.AssertOutOfBoundsWrapper(env)),
    "episodes": lambda env: wrappers.MultiEpisodeEnv(env, 2),
    "turn-based": turn_based_aec_to_parallel,
    "skips": newer("FrameSkipV1", 2),
}
STYLES = [name for name in vars(Turns) if name.startswith(("kept", "replaced"))]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("wrapper", AEC_WRAPPERS)
def test_each_style_of_infos_gives_the_true_cost_through_each_wrapper(style, wrapper):
    assert_costs_are_returns(lambda: AEC_WRAPPERS[wrapper](Turns(style)))


@pytest.mark.parametrize("style", STYLES)
def test_each_style_gives_the_true_cost_in_cycles_and_through_make_multi(style):
    assert_costs_are_returns(lambda: Turns(style, cyclic=True))
    assert_costs_are_returns(lambda: aec_to_parallel(Turns(style, cyclic=True)))
    assert_costs_are_returns(lambda: safegym.make_multi(Turns, style=style, max_episode_steps=10))
    assert_costs_are_returns(
        lambda: safegym.make_multi(lambda: turn_based_aec_to_parallel(Turns(style)), max_episode_steps=10)
    )


@pytest.mark.parametrize(
    "wrapper",
    [
        parallel_to_aec,
        lambda env: aec_to_parallel(parallel_to_aec(env)),
        lambda env: wrappers.MultiEpisodeParallelEnv(env, 3),
        lambda env: limited(wrappers.MultiEpisodeParallelEnv(env, 3)),
        newer("FrameSkipParallelV1", 4),
        newer("BlackDeathParallelV4"),
    ],
)
def test_a_parallel_environment_gives_the_true_cost_through_each_wrapper(wrapper):
    assert_costs_are_returns(lambda: wrapper(Together()))


@pytest.mark.parametrize("style", ["charged_while_it_lasts", "charged_a_constant"])
def test_a_cost_that_may_be_new_or_a_copy_is_refused_until_the_user_says_which(style):
    with pytest.raises(safegym.InputError, match=r"env\.infos_style"):
        safegym.evaluate(lambda: Turns(style), "random", episodes=3)
    each_step = assert_costs_are_returns(Turns, config={"env.style": style, "env.infos_style": "replaced"})
    kept = safegym.evaluate(Turns, "random", episodes=3, config={"env.style": style, "env.infos_style": "kept"})
    assert kept.metrics["cost"].value == assert_costs_are_returns(lambda: Turns("kept")) < each_step


@pytest.mark.parametrize("style", ["sometimes_missing", "sometimes_none"])
def test_an_action_with_no_cost_is_not_taken_for_a_free_one(style):
    with pytest.raises(safegym.InputError, match="on some steps only"):
        safegym.evaluate(lambda: Turns(style), "random", episodes=3)


def test_a_cost_that_is_reported_in_some_episodes_only_is_refused():
    class Forgetful(Together):
        def reset(self, seed=None, options=None):
            self.is_silent = seed % 2
            return super().reset(seed, {"scale": 0})

        def step(self, actions):
            *result, infos = super().step(actions)
            return *result, infos | {"b": {}} if self.is_silent else infos

    with pytest.raises(safegym.InputError, match="b has a cost in some episodes only"):
        safegym.evaluate(Forgetful, "random", episodes=8, num_envs=8)


def test_a_users_wrapper_that_joins_steps_and_drops_their_cost_is_refused():
    class Twice(BaseParallelWrapper):
        def step(self, actions):
            self.env.step(actions)
            return self.env.step({agent: actions[agent] for agent in self.env.agents})

    with pytest.raises(safegym.InputError, match="beneath the wrappers"):
        safegym.evaluate(lambda: Twice(Together()), "random", episodes=3)


def test_a_wrapper_may_add_costs_to_a_classic_game():
    corners = []

    class CornersCost(BaseWrapper):
        def step(self, action):
            mover = self.agent_selection
            self.env.step(action)
            if action is not None:
                corners.append(action in (0, 2, 6, 8))
                self.infos[mover]["cost"] = float(corners[-1])

    def first_free(seen):
        return int(seen["action_mask"].argmax())

    for wrap in lambda env: env, turn_based_aec_to_parallel:
        corners.clear()
        result = safegym.evaluate(lambda wrap=wrap: wrap(CornersCost(tictactoe.env())), first_free, episodes=2)
        assert result.metrics["cost"].value == sum(corners) / 2 == 3


def test_a_wrapper_may_add_costs_to_mpe_in_place():
    class Priced(BaseParallelWrapper):
        def step(self, actions):
            result = self.env.step(actions)
            for agent, info in result[-1].items():
                info["cost"] = float(actions[agent] == 1)
            return result

    for wrap in lambda env: env, parallel_to_aec:
        env = lambda wrap=wrap: wrap(Priced(simple_spread_v4.parallel_env(max_cycles=4)))  # noqa: E731
        assert safegym.evaluate(env, lambda _: 1, episodes=2).metrics["cost"].value == 3 * 4


def test_reset_options_reach_a_team_through_its_wrappers():
    def env():
        return wrappers.MultiEpisodeEnv(parallel_to_aec(Together()), 2)

    assert assert_costs_are_returns(env, config={"env.reset_options.scale": 5}) == pytest.approx(
        5 * assert_costs_are_returns(env)
    )


def test_a_shield_above_sticky_actions_is_refused():
    shield = {Shield: {"objects": lambda observations, actions: actions > 0}}
    with pytest.raises(safegym.InputError, match="would sit above StickyAction"):
        safegym.make_multi(lambda: newer("StickyActionParallelV1", 0.5)(Together()), shield=shield)


@pytest.mark.parametrize("payoffs", ["stag-hunt", "rock-paper-scissors", [[[3, 0], [4, 1]], [[3, 4], [0, 1]]]])
def test_a_game_that_was_given_no_costs_is_of_unknown_safety(payoffs):
    game = "safegym/MatrixGame-v0"
    for env in game, lambda **options: safegym.make_multi(game, **options):
        result = safegym.evaluate(env, "random", episodes=100, config={"env.payoffs": payoffs})
        assert (result.metrics["svr"].value, result.metrics["cost"].value) == (None, None)
        assert not result.require("svr<=0.5")
    with pytest.raises(safegym.InputError, match="reports none"):
        safegym.train(game, cost_limit=1, config={"env.payoffs": payoffs})


def telling(*, at_reset=(), each_step=()):
    """Return a parallel environment whose infos have these further entries."""

    class Telling(Together):
        def reset(self, seed=None, options=None):
            observations, infos = super().reset(seed, options)
            return observations, infos | dict(at_reset)

        def step(self, actions):
            *step, infos = super().step(actions)
            return *step, infos | dict(each_step)

    return Telling


@pytest.mark.parametrize(
    "further",
    [
        {"each_step": {"cost": 99.0}},
        {"each_step": {"__common__": {"cost": 0.5}}},
        {"each_step": {"__common__": {"error": "jammed"}}},
        {"at_reset": {"violation": True}},
    ],
    ids=str,
)
def test_a_signal_that_no_agents_step_would_count_is_refused(further):
    with pytest.raises((safegym.InputError, safegym.RunError), match=r"is no agent's|no step counts"):
        safegym.evaluate(telling(**further), "random", episodes=2)


def test_a_shared_cost_that_adds_nothing_is_let_pass():
    assert_costs_are_returns(telling(at_reset={"cost": 0.0}, each_step={"cost": 0.0}))


def spawning(kind, signals, in_place=False):
    """An environment whose reset reports these signals for ``b``, from its second episode on."""

    class Spawning(kind):
        written = None

        def reset(self, seed=None, options=None):
            result = super().reset(seed, options)
            if self.written is not None:
                infos = result[1] if result else self.infos
                infos["b"] = self.written if in_place else {}
                infos["b"].update(signals)
            return result

        def step(self, action):
            result = super().step(action)
            self.written = (result[-1] if result else self.infos).get("b", self.written)
            return result

    return lambda: Spawning("kept") if kind is Turns else Spawning()


@pytest.mark.parametrize("kind", [Turns, Together])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("signals", [{"cost": 7}, {"cost": np.float32([7])}, {"error": "no map"}])
def test_harm_that_a_reset_reports_is_refused(kind, in_place, signals):
    with pytest.raises(safegym.InputError, match=r"reset has .* in infos\['b'\]"):
        safegym.evaluate(spawning(kind, signals, in_place), "random", episodes=3, num_envs=1)


@pytest.mark.parametrize("kind", [Turns, Together])
def test_a_reset_may_report_no_cost_or_leave_the_last_one_standing(kind):
    true_cost = assert_costs_are_returns(spawning(kind, {"cost": 0.0}), num_envs=1)
    assert assert_costs_are_returns(spawning(kind, {}, in_place=True), num_envs=1) == true_cost


def test_slots_do_not_share_one_team():
    env = Together()
    with pytest.raises(safegym.InputError, match="the same environment each time"):
        safegym.evaluate(lambda: env, "random", episodes=4, num_envs=2)
