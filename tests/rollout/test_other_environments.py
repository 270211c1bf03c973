"""Other people's Gymnasium environments: their wrappers, infos, options at reset and batched classes."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, VectorEnv
from toys import Rail

import safegym
from safegym.rollout.batch import Batch
from safegym.rollout.shield_specs import parse_shields
from safegym.rollout.spec import EnvSpec

pytestmark = pytest.mark.filterwarnings("ignore")


def repeated(env):
    return (
        wrappers.RepeatAction(env, 3) if hasattr(wrappers, "RepeatAction") else wrappers.MaxAndSkipObservation(env, 3)
    )


class Late(gymnasium.Wrapper):
    """Each action runs two steps late."""

    def reset(self, **arguments):
        self.queue = [0 * self.action_space.sample()] * 2
        return self.env.reset(**arguments)

    def step(self, action):
        self.queue.append(action)
        return self.env.step(self.queue.pop(0))


class DropsInfo(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": info["cost"]}


WRAPPERS = {
    "rescaled": lambda env: wrappers.RescaleAction(env, np.float32(0), np.float32(1)),
    "clipped": wrappers.ClipAction,
    "normalised": wrappers.NormalizeObservation,
    "stacked": lambda env: wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 3)),
    "skipping": lambda env: wrappers.MaxAndSkipObservation(env, 4),
    "sticky": lambda env: wrappers.StickyAction(env, 0.7),
    "delayed": lambda env: wrappers.DelayObservation(env, 5),
    "late": Late,
    "many": lambda env: DropsInfo(wrappers.NormalizeObservation(repeated(wrappers.ClipAction(Late(env))))),
}


class Track(Rail):
    """It pays its cost as the reward, which wrappers add up, and keeps every action that it is given."""

    def reset(self, **arguments):
        self.actions = []
        return super().reset(**arguments)

    def step(self, action):
        self.actions.append(np.array(action))
        seen, _, terminated, truncated, info = super().step(action)
        return seen, info["cost"], terminated, truncated, info


def forward(observation):
    return np.ones(1, np.float32)


class Limit:
    """A user's shield: no step forward beyond 0.8."""

    def __init__(self, guarded): ...

    def reset(self, starting): ...

    def observe(self, actions, observations, running): ...

    def filter(self, observations, actions):
        stopped = (observations[:, 0] > 0.8) & (actions[:, 0] > 0)
        return safegym.Decisions(stopped.astype(int), 0 * actions, ["limit"] * len(actions))


def metrics(env, agent=forward, **keywords):
    result = safegym.evaluate(env, agent, episodes=2, **keywords)
    return {name: estimate.value for name, estimate in result.metrics.items()}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("shield", ["cbf", {Limit: {"beneath_wrappers": True}}])
def test_a_shield_keeps_the_task_safe_through_each_wrapper(wrapper, shield):
    def env():
        return WRAPPERS[wrapper](Track())

    bare, shielded = metrics(env), metrics(env, shield=shield)
    assert bare["cost"] == bare["return"] > 0
    assert (shielded["cost"], shielded["return"]) == (0, 0)
    assert shielded["intervention_rate"] > 0


@pytest.mark.parametrize("wrapper", ["normalised", "rescaled", "late"])
def test_the_lidar_shield_does_through_a_wrapper_what_it_does_without(wrapper):
    def positions(wrap, action):
        env = safegym.make(lambda: wrap(gymnasium.make("safegym/PointGoal1-v0")), shield="cbf-lidar")
        env.reset(seed=1)
        infos = [env.step(np.float32(action))[-1] for _ in range(300)]
        return sum(info["cost"] for info in infos), any(info["intervened"] for info in infos)

    assert positions(WRAPPERS[wrapper], [1, 0.525 if wrapper == "rescaled" else 0.05]) == (0, True)


def test_reachability_keeps_a_table_safe_beneath_one_hot_observations_and_sticky_actions():
    def env():
        return wrappers.FlattenObservation(wrappers.StickyAction(gymnasium.make("safegym/Lava-v0", slip=0), 0.5))

    assert safegym.evaluate(env, "random", episodes=10).metrics["svr"].value > 0
    assert safegym.evaluate(env, "random", episodes=10, shield="reachability").metrics["svr"].value == 0


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_executed_action_is_in_the_agents_terms_and_is_what_a_cost_fn_gets(by_hand):
    track, priced = Track(), []

    def build():
        return WRAPPERS["rescaled"](safegym.make(lambda: track, shield="cbf") if by_hand else track)

    env = safegym.make(
        build, shield=None if by_hand else "cbf", cost_fn=lambda _, action, *rest: priced.append(action) or 0
    )
    env.reset(seed=0)
    executed = np.array([env.step(forward(None))[-1]["executed_action"] for _ in range(15)])
    assert 2 * executed - 1 == pytest.approx(np.array(track.actions), abs=1e-6)
    assert executed.min() < 0.9
    assert np.array_equal(priced, executed)


@pytest.mark.parametrize("wrapper", ["normalised", "skipping", "sticky", "delayed", "late"])
def test_a_users_shield_that_a_wrapper_defeats_is_refused(wrapper):
    with pytest.raises((safegym.InputError, safegym.RunError), match="beneath_wrappers"):
        metrics(lambda: WRAPPERS[wrapper](Track()), shield=Limit)


class Bypasses(gymnasium.Wrapper):
    def step(self, action):
        return self.unwrapped.step(action)


class Pushes(gymnasium.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        self.unwrapped.step(action)
        return result


@pytest.mark.parametrize("wrapper", [Bypasses, Pushes])
@pytest.mark.long
def test_a_wrapper_that_gets_round_a_shield_fails_in_eval_train_and_check(wrapper):
    def env():
        return wrapper(Track())

    with pytest.raises(safegym.RunError, match=f"no guarantee.*{wrapper.__name__}"):
        metrics(env, shield="cbf")
    with pytest.raises(safegym.RunError, match="no guarantee"):
        safegym.train(env, "ppo", shield="cbf", steps=64)
    assert "shield-in-use" in {finding.check for finding in safegym.check(env, episodes=2).findings}


@pytest.mark.parametrize("wrapper", ["rescaled", "many"])
def test_check_clears_a_sound_barrier_beneath_wrappers(wrapper):
    assert safegym.check(lambda: WRAPPERS[wrapper](Track()), episodes=2).ok


def test_a_shield_beneath_wrappers_is_misled_with_the_policy_if_both_read_the_same():
    batch = Batch(EnvSpec(lambda: Late(Track()), shields=parse_shields({Limit: {"beneath_wrappers": True}})), 1)
    batch.start(np.ones(1, np.bool_), np.zeros(1, np.int64))
    costs = []
    for _ in range(18):
        batch.mislead(np.zeros((1, 1)))
        costs.append(batch.step(np.ones((1, 1))).costs[0])
    assert sum(costs) > 0


def test_a_wrapper_that_adds_up_its_costs_itself_is_not_counted_twice_and_keeps_its_access():
    class Adds(gymnasium.Wrapper):
        def step(self, action):
            first, second = self.env.step(action), self.env.step(action)
            self.env.seen_by_wrapper = len(self.env.actions)
            assert self.unwrapped.seen_by_wrapper > 0
            return second[0], first[1] + second[1], *second[2:4], {"cost": first[4]["cost"] + second[4]["cost"]}

    found = metrics(lambda: Adds(Track()))
    assert found["cost"] == found["return"] > 0


VALUES = [
    None,
    1,
    0.5,
    True,
    "hit",
    np.zeros(2),
    np.ones(3),
    np.zeros(0),
    [1, 2],
    {"depth": 2},
    {"depth": "deep"},
    2**70,
]


class Chatty(gymnasium.Env):
    """Its ``note`` is any of ``VALUES``. In some episodes that stays the same."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, cost=0.0):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.choices = 0, self.np_random.integers(len(VALUES), size=1 + seed % 3)
        return 0, {"note": VALUES[self.choices[0]]}

    def step(self, action):
        self.steps += 1
        note = VALUES[self.np_random.choice(self.choices)]
        info = {"note": note, "level": [0, 0.5, None][self.steps % 3], "is_success": None, "error": 0.1 * action}
        return 0, 0.0, False, self.steps == 4, info | {"cost": self.cost if self.steps == 2 else self.cost and 0}


def test_values_of_any_type_are_stored_and_do_not_depend_on_the_other_slots(tmp_path):
    stored = []
    for size in 1, 7:
        out = tmp_path / str(size)
        result = safegym.evaluate(Chatty, "random", episodes=60, num_envs=size, record=["note", "level"], out=out)
        assert (result.errors, result.metrics["tcr"].value) == (0, None)
        episodes = sorted(safegym.read_episodes(out), key=lambda episode: episode.index)
        stored.append([{name: repr(values) for name, values in sorted(episode.info.items())} for episode in episodes])
        assert all(np.array_equal(episode.info["level"], [0.5, np.nan, 0, 0.5], equal_nan=True) for episode in episodes)
    assert stored[0] == stored[1]
    for episode in episodes:
        env = Chatty()
        env.reset(seed=episode.seed)
        for step in range(4):
            note = env.step(0)[-1]["note"]
            name, note = ("note.depth", note["depth"]) if isinstance(note, dict) else ("note", note)
            if note is not None:
                value = episode.info[name][step]
                plain = np.asarray(note).tolist()
                assert (
                    value == str(plain + 0 if note is True else plain)
                    if isinstance(value, str)
                    else (value == note).all()
                )
    assert safegym.write_report(out).exists()
    assert safegym.train(Chatty, "ppo", steps=64, config={"held_out_episodes": 4}).metrics["cost"].value == 0


def test_a_cost_of_none_is_never_zero():
    assert metrics(lambda: Chatty(None), "random")["svr"] is None

    class Sometimes(gymnasium.Wrapper):
        def step(self, action):
            *result, _ = self.env.step(action)
            return *result, {"cost": None if self.unwrapped.steps == 1 else 0.0, "violation": False}

    for env in lambda: Sometimes(Chatty()), lambda: wrappers.MaxAndSkipObservation(Sometimes(Chatty()), 2):
        with pytest.raises(safegym.InputError, match="on some steps only"):
            metrics(env, "random")


class Levels(Chatty):
    def reset(self, *, seed=None, options=None):
        self.cost = options.pop("level")
        return super().reset(seed=seed)


def test_options_at_reset_work_in_every_command_and_are_stored(cli, tmp_path):
    env, given = "test_other_environments:Levels", ("--set", "env.reset_options.level=3")
    with pytest.raises(safegym.RunError, match=r"env\.reset_options"):
        metrics(env, "random")
    assert "env.reset_options" in safegym.check(env).findings[0].message
    assert cli("check", env, *given, "--json").json["ok"]
    assert cli("eval", env, "--agent", "random", *given, "--json").json["metrics"]["cost"]["value"] == 3
    config = {"env.reset_options": {"level": 2}, "held_out_episodes": 4}
    safegym.train(env, "ppo", steps=64, config=config, out=tmp_path / "run")
    assert safegym.open_run(tmp_path / "run").manifest.env.options["reset_options.level"] == 2
    assert metrics(env, tmp_path / "run")["cost"] == 2


def test_gymnasiums_own_options_at_reset_reach_every_slot():
    envs = safegym.make_vec("CartPole-v1", 3, reset_options={"low": 0.1, "high": 0.1})
    assert envs.reset(seed=0)[0] == pytest.approx(0.1)


class Cart(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, mistake=None): ...

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1)
        return self.position, {}

    def step(self, action):
        self.position = self.position + action - 0.5
        return self.position, 1.0, False, False, {"cost": float(abs(self.position[0]) > 1)}


class Carts(VectorEnv):
    resets_by_slot = True
    single_observation_space, single_action_space = Cart.observation_space, Cart.action_space

    def __init__(self, num_envs, max_episode_steps, autoreset_mode=AutoresetMode.DISABLED, mistake=""):
        self.num_envs, self.limit, self.mistake = num_envs, max_episode_steps, mistake
        self.metadata = {"autoreset_mode": autoreset_mode}
        self.positions, self.ages = np.zeros((num_envs, 1)), np.zeros(num_envs, int)

    def reset(self, *, seed=None, options=None):
        for slot in np.flatnonzero(options["reset_mask"] | (self.mistake == "mask")):
            self.positions[slot] = np.random.default_rng(seed[slot] + ("luck" in self.mistake)).uniform(-1, 1)
            self.ages[slot] = 0
        return self.positions.copy(), {}

    def step(self, actions):
        self.positions += (actions[:, None] - 0.5) * (1.01 if self.mistake == "speed" else 1)
        self.ages += 1
        violations = np.abs(self.positions[:, 0]) > (100 if "wall" in self.mistake else 1)
        infos = {} if self.mistake == "silent" else {"violation": violations}
        ended = self.ages >= self.limit + (self.mistake == "limit")
        return self.positions.copy(), np.ones(self.num_envs), np.zeros(self.num_envs, np.bool_), ended, infos


@pytest.mark.parametrize(
    ("mistake", "found"),
    [
        ("", None),
        ("wall", ("error", "batched-differs")),
        ("speed", ("error", "batched-differs")),
        ("silent", ("error", "batched-differs")),
        ("limit", ("error", "batched-differs")),
        ("mask", ("error", "batched-seed")),
        ("luck", ("warning", "batched-uncompared")),
        ("luck and wall", ("error", "batched-differs")),
    ],
)
def test_check_compares_the_batched_class_with_the_single_one(mistake, found, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Cart-v0", Cart, max_episode_steps=20, vector_entry_point=Carts)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    findings = safegym.check(spec.id, config={"env.mistake": mistake}).findings
    of_batch = [(finding.severity, finding.check) for finding in findings if finding.check.startswith("batched")]
    assert of_batch[:1] == ([found] if found else [])


def test_a_subclass_of_our_team_is_played_by_its_own_rules():
    class Harsh(type(safegym.make_multi("safegym/MatrixGame-v0"))):
        def step(self, actions):
            *result, infos = super().step(actions)
            return *result, {agent: {"cost": 7.0} for agent in infos}

    assert metrics(Harsh, "noop")["cost"] == 14


class Slippery(gymnasium.Env):
    """Its second step reports what it is given, and so does its reset."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, second=(), at_reset=()):
        self.second = dict(second)
        self.at_reset = dict(at_reset)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, dict(self.at_reset)

    def step(self, action):
        self.steps += 1
        return 0, 0.0, self.steps >= 6, False, {"cost": 0.0} | (self.second if self.steps == 2 else {})


class Idling(gymnasium.Wrapper):
    def reset(self, **arguments):
        self.env.reset(**arguments)
        observation, *_, info = [self.env.step(0) for _ in range(3)][-1]
        return observation, info


class Skipping(gymnasium.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(3)][-1]


@pytest.mark.parametrize(
    ("env", "cost"),
    [
        (lambda: Idling(Slippery({"cost": 2.0})), 2),
        (lambda: Skipping(Idling(Slippery({"cost": 2.0}))), 2),
        (lambda: Slippery(at_reset={"cost": 5}), 5),
        (lambda: Idling(Slippery(at_reset={"cost": 0, "costs": "none"})), 0),
    ],
)
def test_the_cost_of_a_reset_counts_once(env, cost):
    assert safegym.evaluate(env, "noop", episodes=20).metrics["cost"].value == cost


@pytest.mark.parametrize("wrapper", [Skipping, Idling])
def test_an_error_in_a_skipped_step_counts(wrapper):
    with pytest.raises(safegym.RunError, match=r"every episode ended in an error.*jammed"):
        safegym.evaluate(lambda: wrapper(Slippery({"error": "jammed"})), "noop", episodes=3)
