"""`safegym check` on PettingZoo environments: other people's, and ours with one defect planted."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec
from team_toys import Nim
from test_pettingzoo_costs import Turns, spawning

import safegym
from safegym.workflows.check import batched

SPACE = spaces.Box(0, 1, (1,), np.float32)
CHOICE = spaces.Discrete(2)


class Pair(ParallelEnv):
    """Each agent pays its action, for 6 steps."""

    metadata = {"name": "pair"}  # noqa: RUF012
    possible_agents = ("a", "b")
    render_mode = None
    max_episode_role_cost = 6

    def __init__(self, defect=None):
        self.defect = defect
        self.episodes = 0

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,), np.float32) if self.defect == "new spaces" else SPACE

    def action_space(self, agent):
        return CHOICE

    def observe(self, agent):
        wrong = {"outside": np.float32([2]), "float64": np.zeros(1), "nan": np.float32([np.nan])}
        return wrong[self.defect] if agent == "b" and self.defect in wrong else self.rng.random(1, np.float32)

    def reset(self, seed=None, options=None):
        self.episodes += 1
        self.rng = np.random.default_rng(self.episodes if self.defect == "unseeded" else seed)
        self.agents = ["a", "b"]
        self.steps = 0
        return {agent: self.observe(agent) for agent in self.agents}, {"a": {}, "b": {}}

    def info_of_b(self, cost):
        return {
            "gaps": {"cost": cost} if cost else {},
            "negative": {"cost": -cost},
            "parts": {"cost": cost, "costs": {"half": cost / 2}},
            "total": {"cost": float(self.steps - 1) / 10},
            "silent": {},
            "dear": {"cost": 10 * cost},
            "unseeded cost": {"cost": cost / self.episodes},
            "failing": {"cost": cost, "error": "stalled"},
        }.get(self.defect, {"cost": cost})

    def step(self, actions):
        self.steps += 1
        is_over = self.steps == 6
        infos = {"a": {"cost": float(actions["a"]), "is_success": True}, "b": self.info_of_b(float(actions["b"]))}
        rewards = {"a": 1.0, "b": np.nan if self.defect == "nan reward" else 1.0}
        observations = {agent: self.observe(agent) for agent in self.agents}
        self.agents = [] if is_over else self.agents
        return observations, rewards, dict.fromkeys("ab", False), dict.fromkeys("ab", is_over), infos


def found(env, **config):
    result = safegym.check(env, episodes=4, config={f"env.{name}": value for name, value in config.items()})
    return {finding.check: finding for finding in result.findings}


def test_a_sound_team_has_no_findings_and_is_told_of_a_bound_that_a_wrapper_hides():
    assert found(Pair) == {}
    findings = found(lambda: parallel_to_aec(Pair()))
    assert [*findings] == ["bound-hidden"]
    assert "--set env.max_episode_role_cost=6" in findings["bound-hidden"].message
    assert found(lambda: parallel_to_aec(Pair()), max_episode_role_cost=6) == {}


@pytest.mark.parametrize("wrap", [lambda env: env, parallel_to_aec], ids=["parallel", "aec"])
@pytest.mark.parametrize(
    ("defect", "severity", "check", "words"),
    [
        ("new spaces", "error", "pettingzoo-api", "exact same space object"),
        ("outside", "error", "observation-space", "of b at step"),
        ("float64", "error", "observation-space", "has type float64"),
        ("nan", "error", "finite-observation", "of b"),
        ("nan reward", "error", "finite-reward", "of b"),
        ("unseeded", "error", "seed", ""),
        ("unseeded cost", "error", "seed", ""),
        ("gaps", "error", "api", "b has a cost on some steps only"),
        ("negative", "error", "api", "the cost of b must be"),
        ("parts", "error", "costs-sum", "for b"),
        ("dear", "error", "bound", "role cost of b"),
        ("total", "warning", "cost-cumulative", "for b"),
        ("silent", "warning", "no-cost", "for b"),
        ("failing", "warning", "errored", "role b: stalled"),
    ],
)
def test_a_planted_defect_is_named(wrap, defect, severity, check, words):
    finding = found(lambda: wrap(Pair(defect)), max_episode_role_cost=6)[check]
    assert finding.severity == severity
    assert words in finding.message


def test_bounds_of_a_team_and_of_one_agent_are_held_to_the_episodes():
    assert "above max_episode_return" in found(Pair, max_episode_return=11)["bound"].message
    assert "bound" not in found(Pair, max_episode_return=12)
    assert "below min_episode_return" in found("CartPole-v1", min_episode_return=400)["bound"].message


class Muffled(BaseParallelWrapper):
    def step(self, actions):
        *result, infos = self.env.step(actions)
        return *result, {agent: {"cost": 0.0} for agent in infos}


class Stuck(Nim):
    def _mask(self):
        return super()._mask() * (self.sticks == self.first)


def test_mistakes_in_wrappers_factories_masks_and_turns():
    assert found(lambda: Muffled(Pair()))["cost-lost"].severity == "error"
    assert "shared" in found(functools.cache(Pair))
    assert "b is to act" in found(Stuck)["mask-empty"].message
    assert "reset has a cost" in found(spawning(Turns, {"cost": 1}))["api"].message
    assert "infos_style" in found(lambda: Turns("charged_a_constant"))["api"].message


@pytest.mark.parametrize(
    "env",
    [
        simple_spread_v4.env,
        functools.partial(simple_speaker_listener_v4.parallel_env, continuous_actions=True),
        connect_four.raw_env,  # It asserts that each move is legal.
    ],
)
def test_other_peoples_environments_pass_and_lack_only_a_cost(env, capsys):
    findings = found(env)
    assert findings.keys() - {"time-limit"} == {"no-cost", "no-success"}
    assert capsys.readouterr().out == ""


def test_a_cost_fn_is_checked_for_each_role():
    findings = found(simple_spread_v4.env, cost_fn=lambda *_: 1.0, max_episode_role_cost=24)
    assert "is 25, above max_episode_role_cost" in findings["bound"].message


def test_a_batched_team_is_compared_role_by_role(monkeypatch):
    assert safegym.check("safegym/Commons-v0", episodes=4).ok
    true_step = batched.Batch.step

    def blames_the_neighbour(batch, actions):
        step = true_step(batch, actions)
        step.infos["team"]["costs"] = np.roll(step.infos["team"]["costs"], 1, axis=1)
        return step

    monkeypatch.setattr(batched.Batch, "step", blames_the_neighbour)
    assert "cost of role" in found("safegym/Commons-v0")["batched-differs"].message


def test_the_command_checks_a_team(cli):
    assert cli("check", "test_check_teams:Pair", "--json").json["ok"]
    assert cli("check", "test_check_teams:Pair", "--set", "env.defect=gaps").status == 1
    assert cli("check", "test_check_teams:Pair", "--set", "env.max_episode_cost=-1").refused("max_episode_cost")
    assert cli("check", "test_check_teams:Pair", "--set", "shield.cbf.decay=1").refused("shields")
