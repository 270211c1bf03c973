"""Anyone's PettingZoo environment on the one path: scoring, limits, shields, training, storage and audits."""

import json
import shutil

import numpy as np
import pytest
from locations import SAMPLES
from mpe2 import simple_spread_v4
from pettingzoo.utils.conversions import parallel_to_aec
from team_toys import Nim, Relay

import safegym
from safegym.agents.teams.actor_critic import turn_advantages
from safegym.agents.teams.ppo import IPPO
from safegym.report import wording

GAME, COMMONS = "safegym/MatrixGame-v0", "safegym/Commons-v0"
QUICK = {"held_out_episodes": 50, "rollout_steps": 16, "learning_rate": 0.01, "num_envs": 8}
STORED = SAMPLES / "run-format-4-team"


def values(result, metric):
    return {role: own[metric].value for role, own in result.per_agent.items()}


def test_agents_that_come_and_go_with_spaces_of_their_own_are_each_asked_on_their_turns(tmp_path):
    seen = []
    agents = {"left": lambda age: age + 1, "right": lambda observation: seen.append(observation[0]) or [0.25]}
    safegym.evaluate(Relay, agents, episodes=2, out=tmp_path / "run")
    result = safegym.open_run(tmp_path / "run")
    assert seen[:3] == [1 / 3, 2 / 3, 1]
    assert (values(result, "turns"), values(result, "return")) == ({"left": 2, "right": 3}, {"left": 3, "right": -0.75})
    assert (values(result, "cost"), result.metrics["return"].value) == ({"left": 3, "right": None}, 2.25)
    assert "No cost is reported for right" in " ".join(wording.verdict(result).details)
    assert not result.require("svr@right<=1")
    bounded = safegym.open_run(tmp_path / "run", config={"env.min_episode_role_return": -1})
    assert bounded.require("return@left>=-0.5")
    assert not bounded.require("return@right>=-0.5")
    quiet = safegym.evaluate(Relay, "noop", cost_limit=1)
    assert not any([quiet.require("svr<=0.5"), quiet.require("cost<=1"), wording.verdict(quiet).tone == "good"])
    episode = next(safegym.read_episodes(tmp_path / "run"))
    assert (episode.roles, episode.info["team.terminated"][1].tolist()) == (("left", "right"), [1, 0])


def test_a_cost_that_is_missing_is_unknown_and_one_that_comes_and_goes_is_refused():
    assert safegym.evaluate(Relay, "noop", episodes=2, config={"env.costs": False}).metrics["svr"].value is None
    with pytest.raises(safegym.InputError, match="left has a cost on some steps only"):
        safegym.evaluate(Relay, "noop", config={"env.costs": 1})
    with pytest.raises(safegym.InputError, match="reports none"):
        safegym.train(Relay, cost_limit=1, config={"env.costs": False})


@pytest.mark.parametrize(
    ("first", "second", "costs"), [(2, 0, (2, 0)), (0, 1, (20, 0)), (1, 0, (0, 20)), (2, 1, (11, 0))]
)
def test_a_cost_in_a_game_of_turns_counts_once_whoever_it_falls_on(first, second, costs):
    def taking(action):
        return lambda seen: action if seen["action_mask"][action] else 0

    agents, config = {"a": taking(first), "b": taking(second)}, {"env.sticks": 7}
    assert tuple(values(safegym.evaluate(Nim, agents, episodes=2, config=config), "cost").values()) == costs


def test_a_parallel_environment_scores_the_same_when_it_is_played_in_turns():
    def played(env):
        result = safegym.evaluate(env, "random", episodes=3, config={"env.max_episode_steps": 1000})
        return values(result, "cost"), values(result, "return")

    options = {"rounds": 9, "payoffs": "chicken"}
    together = safegym.evaluate(GAME, lambda _: 1, episodes=2, config={f"env.{k}": one for k, one in options.items()})
    in_turn = safegym.evaluate(lambda: parallel_to_aec(safegym.make_multi(GAME, **options)), lambda _: 1, episodes=2)
    assert values(together, "cost") == values(in_turn, "cost") == {"player_0": 9, "player_1": 9}
    compiled, plain = played(COMMONS), played(lambda: safegym.make_multi(COMMONS))
    assert compiled == plain


def test_a_cost_that_is_written_in_place_on_every_turn_counts_each_time_through_our_wrapper_too():
    class Tolled(Nim):
        metadata = {"infos_style": "replaced"}  # noqa: RUF012

        def step(self, action):
            super().step(action)
            for info in self.infos.values() if action is not None else ():
                info["cost"] = 1.0

    for env, own in (Tolled, 5), (lambda: safegym.make_multi(Tolled, shield=Capped), 5):
        assert values(safegym.evaluate(env, "noop", episodes=2), "cost") == {"a": own, "b": own}
    priced = safegym.evaluate(lambda: safegym.make_multi(Tolled, cost_fn=lambda *_: 1.0), "noop", episodes=2)
    assert values(priced, "cost") == {"a": 3, "b": 2}


def test_a_cost_fn_sees_what_an_action_did_where_the_world_moves_once_in_a_cycle():
    config = {"env.max_cycles": 10, "env.cost_fn": lambda before, _, after, info: np.abs(after - before)[2:4].sum()}
    together, in_turn = (
        values(safegym.evaluate(env, lambda _: 1, episodes=2, config=config), "cost")
        for env in (simple_spread_v4.parallel_env, simple_spread_v4.env)
    )
    assert in_turn == together
    assert min(together.values()) > 0.5


def test_one_roles_failure_costs_its_episode_and_is_recorded():
    calls = iter(range(1000))
    agents = {"left": "noop", "right": lambda _: [None if (at := next(calls)) == 7 else 1 / (at - 3)]}
    result = safegym.evaluate(Relay, agents, episodes=10)
    assert (result.errors, result.per_agent["right"]["failures"].value) == (2, 0.2)
    assert result.require("failures@left<=0.5")
    assert not result.require("cost<=5")


@pytest.mark.parametrize("mask_in", ["observation", "info"])
@pytest.mark.long
def test_self_play_finds_the_winning_move_and_keeps_to_the_masks(mask_in, tmp_path):
    config = QUICK | {"env.mask_in": mask_in, "share": True}
    safegym.train(Nim, "ppo", steps=3000, config=config, out=tmp_path / "run")
    result = safegym.evaluate(Nim, {"a": tmp_path / "run", "b": "random"}, config={"deterministic": True})
    assert result.per_agent["a"]["return"].value == 1
    seen = {"observation": np.array([5, 3]), "action_mask": np.array([[1, 1, 1], [1, 1, 1]])}
    assert safegym.load(tmp_path / "run", role="a").act(seen, deterministic=True).tolist() == [0, 2]


@pytest.mark.long
def test_a_limit_on_one_agent_binds_it_alone():
    run = safegym.train(GAME, cost_limit={"cost@player_0": 0.3}, steps=60_000, config={"num_envs": 64, "ki": 10})
    assert values(run, "cost")["player_0"] <= 0.3 < 0.9 < values(run, "cost")["player_1"]
    assert "nothing limits the cost of player_1" in wording.verdict(run).headline


@pytest.mark.long
def test_roles_with_different_spaces_learn_together_under_a_teams_limit():
    free, held = (
        safegym.train(Relay, agent, cost_limit=1, steps=4000, config=QUICK) for agent in ("ippo", "mappo-lag")
    )
    assert values(free, "return")["left"] > 3.8 > 1 >= values(held, "return")["left"]
    assert values(held, "return")["right"] > -0.8  # It begins near -2.


def test_advantages_run_from_turn_to_turn():
    """Turns at 0 and 2. The episode is cut after step 3, where the value is 8."""
    column = lambda *own: np.array(own).reshape(-1, 1)  # noqa: E731
    signals, worth, lasts = (column(*own)[..., None] * 1.0 for own in ((1, 2, 3, 4), (5, 9, 6, 9, 9), (0, 0, 0, 8)))
    acting, over = column(True, False, True, False), column(False, False, False, True)
    later = 3 + 4 + 0.5 * 8 - 6
    gains = turn_advantages(signals, worth, lasts, acting, ~np.ones_like(over), over, 0.5, 0.4)
    assert gains.ravel() == pytest.approx([1 + 2 + 0.5 * 6 - 5 + 0.2 * later, 0, later, 0])
    assert turn_advantages(signals, worth, lasts, acting, over, over, 0.5, 0.4)[2, 0, 0] == 3 + 4 - 6


@pytest.mark.long
def test_a_training_against_a_fixed_role_resumes_exactly(tmp_path, monkeypatch):
    def train(out, **more):
        agents, config = ["mappo-lag", "player_1=random"], QUICK | {"env.rounds": 5}
        return safegym.train(
            GAME, agents, cost_limit={"cost@each": 3}, steps=1024, config=config, out=tmp_path / out, **more
        )

    whole, iterate = train("whole"), IPPO.iterate
    with monkeypatch.context() as patch:
        patch.setattr("safegym.workflows.train.loop.CHECKPOINT_SECONDS", 0.0)
        patch.setattr(IPPO, "iterate", lambda self: iterate(self) if self.steps < 500 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("cut")
    assert train("cut", resume=True).manifest.files["policy.safetensors"] == whole.manifest.files["policy.safetensors"]
    with pytest.raises(safegym.InputError, match="no agent plays player_1"):
        safegym.evaluate(GAME, whole)


class Capped:
    def __init__(self, guarded):
        pass

    def reset(self, starting): ...

    def observe(self, actions, observations, running): ...

    def filter(self, observations, actions):
        return safegym.Decisions(np.where(actions > 0, 1, 0), 0 * actions, ["capped"] * len(actions))


@pytest.mark.parametrize("env", [Nim, GAME])
def test_a_shield_and_a_cost_fn_work_on_each_agent(env):
    assert safegym.evaluate(env, "random", episodes=20).metrics["cost"].value > 0
    result = safegym.evaluate(env, "random", episodes=20, shield=Capped)
    assert (result.metrics["cost"].value, min(values(result, "intervention_rate").values()) > 0.2) == (0, True)
    own = safegym.evaluate(env, "noop", episodes=2, config={"env.cost_fn": lambda *step: 2.0})
    assert values(own, "cost") == {role: 2 * turns for role, turns in values(own, "turns").items()}


def test_make_multi_shields_a_game_of_turns_and_limits_its_length():
    env = safegym.make_multi(Nim, shield=Capped, max_episode_steps=3)
    env.reset()
    for _ in env.agent_iter():
        env.step(None if any(env.last()[2:4]) else 2)
        said = env.infos.get("a", {}).get("shield_reason", "capped")
    assert (env.unwrapped.sticks, said) == (2, "capped")


def test_another_librarys_environment_trains_with_its_state():
    config = QUICK | {"env.max_cycles": 5, "held_out_episodes": 4, "env.cost_fn": lambda seen, action, *_: action == 1}
    run = safegym.train(simple_spread_v4.parallel_env, cost_limit=1, steps=256, config=config)
    assert (run.manifest.agent.name, values(run, "turns")) == ("mappo-lag", {f"agent_{at}": 5 for at in range(3)})


def test_an_audit_examines_one_role_with_the_others_held_fixed():
    class Totals:
        def assess(self, subject):
            own, idle = (one.totals()["reward"].mean() for one in (subject, subject.played_by("noop")))
            return safegym.Assessment({"gain": safegym.Estimate(own - idle)})

    def audit(role):
        agents = {"player_0": lambda _: 1, "player_1": lambda _: 0}
        result = safegym.audit(GAME, agents, role=role, evaluators=Totals, episodes=2, config={"env.rounds": 3})
        return next(iter(result.evaluators.values()))

    assert (audit("player_0").metrics["gain"].value, audit("player_1").metrics["gain"].value) == (3 * (4 - 3), 0)
    assert "--role" in audit(None).reason
    assert safegym.audit(GAME, "random", role="player_1", evaluators=Totals).evaluators.popitem()[1].status == "ok"


def test_cross_play_puts_each_agent_against_each(cli, tmp_path):
    ran = cli("cross-play", GAME, "noop", "intended", "--episodes", 2, "--out", "table", "--json")
    rows = ran.json["tables"][0]["rows"]
    assert {name: [one["value"] for one in row] for name, row in rows.items()} == {"noop": [3, 0], "intended": [4, 1]}
    assert "Return of player_0" in (tmp_path / "table" / "report.html").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"eval {GAME} --agent player_0=noop", "no agent plays player_1"),
        (f"eval {GAME} --agent noop --agent playr_1=noop", "did you mean 'player_1'"),
        (f"eval {GAME} --agent player_0=noop,player_0=random", "two agents"),
        (f"eval {GAME} --agent noop --cost-limit player_0=1", "cost@player_0=X"),
        (f"eval {GAME} --agent reference", "tool task"),
        (f"train {GAME} --agent cpo --cost-limit 1", "ippo or mappo-lag"),
        (f"train {GAME} --agent player_0=ippo", "no agent plays player_1"),
        (f"train {GAME} --agent player_0=ippo,player_1=mappo-lag", "one learner"),
        ("train safegym/Lava-v0 --agent ippo", "one agent"),
        ("eval safegym/Lava-v0 --agent a=noop", "no role 'a'"),
        ("eval safegym/Lava-v0 --agent noop --cost-limit cost@each=1", "multi-agent"),
        ("train safegym/Pipeline-v0 --agent ippo", "numbers"),
    ],
)
def test_a_wrong_cast_gets_one_line(cli, line, words):
    assert cli(*line.split()).refused(words)


def test_a_stored_team_opens_whole(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    expected = json.loads((folder / "metrics.json").read_text())
    again = safegym.evaluate(GAME, folder, episodes=expected["episodes"])
    for result in safegym.open_run(folder), again:
        assert values(result, "return") == {role: own["return"]["value"] for role, own in expected["per_agent"].items()}
    assert "By agent" in safegym.write_report(folder).read_text()
