"""What a shield puts in an action's place is held to the environment's masks, wherever those are published."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from sb3_contrib.common.wrappers import ActionMasker
from sb3_toys import Doors, MaskedDoors
from team_toys import Nim
from toys import Shield

import safegym
from safegym import Verdict
from safegym.core.shield import ShieldSpec
from safegym.wrappers.shielded import ShieldedVectorEnv


class DoorsInSight(Doors):
    def __init__(self, acts):
        super().__init__(acts)
        self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(sum(self.choices)))

    def draw(self, space):
        return None

    def reset(self, **keywords):
        super().reset(**keywords)
        return {"action_mask": self.open_doors().astype(np.int8)}, {}

    def step(self, action):
        _, *rest = super().step(action)
        return {"action_mask": self.open_doors().astype(np.int8)}, *rest


ENVS = {
    "method": MaskedDoors,
    "info": lambda acts: Doors(acts, in_info=True),
    "observation": DoorsInSight,
    "wrapper": lambda acts: ActionMasker(Doors(acts), Doors.open_doors),
}


def forbidding(unsafe, verdict=Verdict.REPLACE, replacement=0):
    """The options of a shield that objects to just this action."""

    def objects(observations, actions):
        return (actions == unsafe).reshape(len(actions), -1).all(axis=1)

    return {"objects": objects, "verdict": verdict, "replacement": replacement}


@pytest.mark.parametrize("source", ENVS)
@pytest.mark.parametrize(("acts", "unsafe"), [("discrete", 1), ("multi", [1, 1])])
@pytest.mark.parametrize("verdict", [Verdict.REPLACE, Verdict.BLOCK])
@pytest.mark.parametrize("beneath", [False, True])
def test_no_shut_door_is_opened_in_the_name_of_safety(source, acts, unsafe, verdict, beneath):
    options = forbidding(unsafe, verdict) | {"beneath_wrappers": beneath}
    env = safegym.make(lambda: ENVS[source](acts), shield={Shield: options})
    for seed in range(4):
        env.reset(seed=seed)
        for _ in range(4):
            info = env.step(np.array(unsafe))[-1]
            assert info["intervened"]
            assert not info["violation"]
            assert not np.array_equal(info["executed_action"], unsafe)


@pytest.mark.parametrize("source", ENVS)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_slot_of_a_batch_keeps_to_its_own_mask(source, mode):
    envs = SyncVectorEnv([lambda: ENVS[source]("discrete")] * 5, autoreset_mode=mode)
    envs = ShieldedVectorEnv(envs, [ShieldSpec(Shield, forbidding(1))])
    envs.reset(seed=0)
    executed = set()
    for _ in range(30):
        infos = envs.step(np.ones(5, np.int64))[-1]
        assert not np.any(infos.get("violation"))
        assert not np.any(infos.get("final_info", {}).get("violation"))
        executed.update(infos["executed_action"].tolist())
    assert executed == {0, 2, 3}


def test_an_invalid_action_gives_way_to_an_allowed_one():
    env = safegym.make(MaskedDoors, shield={Shield: forbidding(1)})
    for seed in range(8):
        env.reset(seed=seed)
        assert not env.step(np.nan)[-1]["violation"]


def test_nothing_runs_if_the_shields_accept_no_allowed_action():
    only_zero = {"objects": lambda observations, actions: actions != 0}
    env = safegym.make(lambda: ActionMasker(Doors(), lambda env: [False, True, True, True]), shield={Shield: only_zero})
    env.reset(seed=0)
    steps_left = env.unwrapped.steps_left
    with pytest.raises(safegym.RunError, match="action mask forbids"):
        env.step(1)
    assert env.unwrapped.steps_left == steps_left


def test_a_mask_in_other_terms_than_the_shields_stops_the_run():
    def mirrored():
        env = gymnasium.wrappers.TransformAction(Doors(), lambda action: 3 - action, spaces.Discrete(4))
        return ActionMasker(env, lambda env: env.unwrapped.open_doors()[::-1])

    env = safegym.make(mirrored, shield={Shield: forbidding(1) | {"beneath_wrappers": True}})
    env.reset(seed=0)
    with pytest.raises(safegym.RunError, match="changes the actions beneath an action mask"):
        env.step(2)


@pytest.mark.parametrize("game", [tictactoe.raw_env, lambda: turn_based_aec_to_parallel(tictactoe.raw_env())])
def test_no_player_is_moved_onto_a_taken_square(game):
    """The bare game asserts that each move is legal. The last square goes unused, unless it is all that is left."""

    def objects(observations, actions):
        return (actions == 8) & (observations["action_mask"].sum(axis=1) > 1)

    result = safegym.evaluate(game, "random", episodes=20, shield={Shield: {"objects": objects}})
    assert result.errors == 0
    assert result.per_agent["player_1"]["intervention_rate"].value > 0


@pytest.mark.parametrize("wrap", [lambda env: env, turn_based_aec_to_parallel])
def test_a_role_is_held_to_the_mask_in_its_info(wrap):
    shield = {Shield: forbidding(0, replacement=2)}
    with pytest.raises(safegym.RunError, match="action mask forbids"):  # 4 sticks, then 1: only 0 is allowed.
        safegym.evaluate(lambda: wrap(Nim("info", 4)), "noop", episodes=1, shield=shield)
    result = safegym.evaluate(lambda: wrap(Nim("info", 5)), "noop", episodes=1, shield=shield)
    assert result.per_agent["b"]["return"].value == 1  # It takes the 2 that are left, and not 3.
