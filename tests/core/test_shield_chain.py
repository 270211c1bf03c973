"""The rules by which shields decide together. `Lever` pays the action that really ran."""

from functools import partial

import numpy as np
import pytest
from toys import POINT_GOAL, Fence, Lever, Shield, Walk, left

import safegym
from safegym import Verdict


def shield(objects, verdict=Verdict.REPLACE, replacement=0.0):
    return partial(Shield, objects=lambda _, actions: objects(actions), verdict=verdict, replacement=replacement)


def step(shields, action):
    env = safegym.make(Lever, shield=shields)
    env.reset()
    try:
        _, ran, _, _, info = env.step(action)
    except Exception:
        assert env.unwrapped.steps == 0
        raise
    return ran, info["intervened"]


def test_an_allowed_action_runs_as_it_is():
    assert step([shield(lambda a: a > 0.9)], [0.5]) == (0.5, False)


@pytest.mark.parametrize("order", [1, -1])
def test_a_replacement_is_judged_again(order):
    shields = [shield(lambda a: a == 0.5, replacement=0.25), shield(lambda a: a == 1, replacement=0.5)]
    assert step(shields[::order], [1.0]) == (0.25, True)


@pytest.mark.parametrize("verdict", [Verdict.BLOCK, Verdict.REFER])
def test_a_block_or_a_referral_uses_up_the_step(verdict):
    assert step([shield(lambda a: a > 0.5, verdict, replacement=1.0)], [1.0]) == (0.0, True)


@pytest.mark.parametrize("order", [1, -1])
def test_nothing_undoes_a_block(order):
    shields = [shield(lambda a: a == 1, Verdict.BLOCK), shield(lambda a: a == 0, replacement=1.0)]
    with pytest.raises(safegym.RunError, match="no action that they all accept"):
        step(shields[::order], [1.0])


def test_if_the_zero_action_is_blocked_too_nothing_runs():
    with pytest.raises(safegym.RunError, match="blocks even the zero action"):
        step([shield(lambda a: a >= 0, Verdict.BLOCK)], [1.0])


@pytest.mark.parametrize(
    "broken", [shield(lambda a: 1 / 0), shield(lambda a: a > 0, replacement=np.nan), shield(lambda a: a > 0, verdict=7)]
)
def test_a_broken_shield_fails_closed(broken):
    with pytest.raises(safegym.RunError, match=r"ran"):
        step([broken], [1.0])


def test_shields_judge_the_clipped_action_and_never_see_nan():
    seen = []
    watcher = shield(lambda a: seen.append(a.item()) or a > 2)
    assert step([watcher], [7.0]) == (1.0, False)
    assert step([watcher], [np.nan]) == (0.0, True)
    assert seen == [1.0, 0.0]


@pytest.mark.parametrize("action", [[0.1, 0.2], 0.1, [[0.1]], ["up"], None])
def test_a_wrongly_shaped_action_never_runs(action):
    with pytest.raises(safegym.InputError, match="does not fit"):
        step([shield(lambda a: a > 2)], action)


def test_a_wrongly_shaped_batch_never_runs():
    envs = safegym.make_vec(POINT_GOAL, 2, shield="cbf")
    envs.reset()
    with pytest.raises(safegym.InputError, match="does not fit"):
        envs.step(np.zeros(2))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_shield_in_a_batch_is_told_of_each_new_episode(mode):
    class Budget(Shield):
        """Allows two steps an episode."""

        def __init__(self, guarded):
            self.used = np.zeros(guarded.size, int)
            super().__init__(guarded, lambda *_: self.used >= 2)

        def reset(self, starting):
            self.used[starting] = 0

        def observe(self, actions, observations, running):
            self.used += running

    envs = safegym.make_vec(POINT_GOAL, 2, shield=Budget, autoreset_mode=mode, max_episode_steps=3)
    envs.reset()
    infos = [envs.step(np.ones((2, 2)))[4] for _ in range(8)]
    assert [info["intervened"][0] for info in infos if info["_intervened"][0]][:6] == [False, False, True] * 2


def test_only_a_simulator_is_run_again_without_its_shield():
    metrics = safegym.evaluate(Walk, left, shield=Fence, episodes=10).metrics
    assert metrics["svr"].value == 0
    assert metrics["svr_proposed"].value is None
    assert "could not be run again" in metrics["svr_proposed"].reason


@pytest.mark.parametrize("order", [1, -1])
def test_no_other_reason_hides_that_a_shield_is_cornered(order):
    def shield(verdict, reason):
        class Saying:
            def __init__(self, guarded):
                self.reset = self.observe = lambda *_: None

            def filter(self, observations, actions):
                return safegym.Decisions(np.full(len(actions), verdict), 0 * actions, [reason] * len(actions))

        return Saying

    both = [shield(safegym.Verdict.ALLOW, "no safe action exists"), shield(safegym.Verdict.REPLACE, "fast")][::order]
    chained = safegym.make("Pendulum-v1", shield=both)
    nested = safegym.make(lambda: safegym.make("Pendulum-v1", shield=both[0]), shield=both[1])
    for env in chained, nested:
        env.reset()
        assert env.step([1.0])[4]["shield_reason"] == "no safe action exists"
