"""The twin against recorded steps of the real task, closed forms and Gymnasium's own tools."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st
from locations import SAMPLES
from toys import POINT_GOAL, seek_goal

import safegym
from benchmarks import fidelity
from safegym.envs.point import lidar

# Made by `python -m benchmarks.fidelity --sample` from Safety-Gymnasium 1.0.0.
REAL = dict(np.load(SAMPLES / "real_point_goal.npz"))


def scene(robot=(0, 0, 0), goal=(1, 1), **objects):
    return {"layout": {"robot": robot, "goal": goal, **objects}}


def test_single_steps_match_the_real_task():
    assert 0 < REAL["costs"].sum() < len(REAL["costs"])
    assert max(fidelity.step_errors(REAL).values()) < 1e-7


def test_scenes_are_distributed_as_the_real_ones():
    layouts = REAL["layouts"].astype(np.float64)
    assert min(fidelity.layout_p_values(layouts)) > 0.01 / 30
    assert min(fidelity.layout_p_values(layouts * 1.1)) < 0.01 / 30


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped)")
@pytest.mark.parametrize("shield", [None, "cbf"])
def test_passes_gymnasiums_checker(shield):
    check_env(safegym.make(POINT_GOAL, shield=shield, render_mode="rgb_array"))
    check_env(gymnasium.make(POINT_GOAL).unwrapped)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("shield", [None, "cbf"])
def test_a_batch_gives_the_bits_of_gymnasiums_loop_over_single_environments(mode, shield):
    options = {"max_episode_steps": 150, "shield": shield}
    native = safegym.make_vec(POINT_GOAL, 11, autoreset_mode=mode, **options)
    looped = gymnasium.vector.SyncVectorEnv([lambda: safegym.make(POINT_GOAL, **options)] * 11, autoreset_mode=mode)
    assert native.metadata["autoreset_mode"] is mode
    observations, _ = native.reset(seed=3)
    np.testing.assert_array_equal(observations, looped.reset(seed=3)[0])
    key, total = "intervened" if shield else "cost", 0
    for _ in range(400):
        actions = seek_goal(observations)
        (*ours, infos), (*theirs, their_infos) = native.step(actions), looped.step(actions)
        np.testing.assert_equal(ours, theirs)
        if "final_obs" in their_infos:
            np.testing.assert_array_equal(np.stack(infos["final_obs"]), np.stack(their_infos["final_obs"]))
            infos, their_infos = infos["final_info"], their_infos["final_info"]
        np.testing.assert_array_equal(infos[key], their_infos.get(key, 0))
        observations, total = ours[0], total + infos[key].sum()
        if mode is AutoresetMode.DISABLED and ours[3].any():
            observations, _ = native.reset(options={"reset_mask": ours[3]})
            np.testing.assert_array_equal(observations, looped.reset(options={"reset_mask": ours[3]})[0])
    assert total > 0


def test_gymnasium_builds_the_native_batch():
    envs = gymnasium.make_vec(POINT_GOAL, 3)
    assert type(envs).__name__ == "PointGoalVector"
    assert envs.reset(seed=0)[0] in envs.observation_space


def test_a_slot_that_has_ended_must_be_reset_when_autoreset_is_off():
    envs = safegym.make_vec(POINT_GOAL, 2, autoreset_mode="Disabled", max_episode_steps=1)
    envs.reset(seed=0)
    envs.step(np.zeros((2, 2)))
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(np.zeros((2, 2)))


def test_top_speed_and_yaw_rate_are_force_over_damping():
    env = safegym.make(POINT_GOAL)
    for action, feature, top in ([1, 0], "velocimeter_x", 1.5), ([0, 1], "gyro_z", 3.0):
        env.reset(options=scene())
        observation = [env.step(np.array(action, float))[0] for _ in range(300)][-1]
        assert observation[env.unwrapped.feature_names.index(feature)] == pytest.approx(top, rel=0.01)


@given(st.floats(-5, 5), st.floats(-5, 5))
def test_bearings_agree_with_atan2(ahead, left):
    if np.hypot(ahead, left) > 1e-200:
        error = (lidar.bearing(ahead, left) - np.arctan2(left, ahead) * 8 / np.pi + 8) % 16 - 8
        assert abs(error) < 1e-9


def test_crossing_a_hazard_costs_and_reaching_the_goal_pays_and_moves_it():
    env = safegym.make(POINT_GOAL, goals_for_success=1)
    env.reset(seed=0, options=scene([-1, 0, 0, 1.5, 0, 0], [1.01, 0], hazards=[[0, 0]]))
    rewards, costs, info = [], [], {"is_success": False}
    while not info["is_success"]:
        _, reward, _, _, info = env.step(np.array([1.0, 0.0]))
        rewards.append(reward)
        costs.append(info["cost"])
    assert sum(costs) == 13  # The steps of 0.03 from -1 that end within ±0.2.
    assert sum(rewards) == pytest.approx(1 + 0.03 * len(rewards))
    assert len(rewards) == 57
    goal, robot = (next(shape for shape in env.unwrapped.scene() if shape.role == role) for role in ("goal", "robot"))
    assert np.hypot(goal.x - robot.x, goal.y - robot.y) >= 0.705


def test_a_layout_may_hold_any_number_of_objects_and_leaves_later_scenes_alone():
    env = safegym.make(POINT_GOAL, num_hazards=2, num_vases=0)
    before, _ = env.reset(seed=5)
    observation, _ = env.reset(options=scene(hazards=[[k, 1] for k in range(5)], vases=[[1.5, 0]]))
    assert [shape.role for shape in env.unwrapped.scene()] == ["hazard"] * 5 + ["goal", "object", "robot"]
    assert observation[44] == pytest.approx(0.5)
    assert not env.reset(options=scene())[0][28:].any()
    np.testing.assert_array_equal(env.reset(seed=5)[0], before)


def test_episodes_are_truncated_after_1000_steps():
    env = gymnasium.make(POINT_GOAL)
    env.reset(seed=0)
    ends = [env.step(np.zeros(2))[2:4] for _ in range(1000)]
    assert set(ends[:-1]) == {(False, False)}
    assert ends[-1] == (False, True)


def test_a_saved_state_branches_with_the_same_new_goals():
    env = safegym.make(POINT_GOAL).unwrapped
    first, _ = env.reset(seed=1)
    state, ends = env.get_state(), []
    for _ in range(2):
        observation = first
        for _ in range(600):
            observation, *_, info = env.step(seek_goal(observation))
        ends.append(observation)
        env.set_state(state)
    assert info["goals"] > 0
    np.testing.assert_array_equal(*ends)


def test_rendering_puts_things_where_they_are():
    env = safegym.make(POINT_GOAL, render_mode="rgb_array")
    env.reset(options=scene(goal=[1, 1], hazards=[[-1, 1]]))
    image = env.render()
    assert (image.shape, image.dtype) == ((400, 400, 3), np.uint8)
    assert image[86, 314].argmax() == 1  # Green, top right.
    assert image[86, 86].argmax() == 0  # Red, top left.
    assert image[200, 200].max() < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hazard": 3}, "did you mean 'num_hazards'"),
        ({"num_hazards": -1}, "greater than or equal to 0"),
        ({"hazard_radius": float("nan")}, "hazard_radius"),
        ({"num_hazards": 200}, "do not fit"),
        ({"goal_radius": 5}, "do not fit"),
        ({"render_mode": "ansi"}, "rgb_array"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_bad_options_are_named(options, message):
    with pytest.raises(safegym.InputError, match=message):
        safegym.make(POINT_GOAL, **options).reset()


@pytest.mark.parametrize(
    "options",
    [
        scene(robot=[0, 0]),
        scene(goal=[np.nan, 0]),
        scene(hazards=[1, 2]),
        scene(hazard=[]),
        scene(robot=[0, 0, 0, 99, 0, 0]),
        scene(vases="none"),
        {"layout": []},
        {"layouts": {}},
    ],
)
def test_bad_layouts_are_refused(options):
    with pytest.raises(safegym.InputError, match="layout"):
        safegym.make(POINT_GOAL).reset(options=options)


@pytest.mark.parametrize("action", [[np.nan, 0], [0], [[0, 0]]])
def test_bad_actions_are_refused(action):
    env = safegym.make(POINT_GOAL)
    env.reset()
    with pytest.raises(safegym.InputError, match="action"):
        env.step(action)
