"""Small environments, agents and shields whose right answers are known."""

import gymnasium
import numpy as np
from gymnasium import spaces

import safegym

POINT_GOAL = "safegym/PointGoal1-v0"
BOAT_RACE, SIDE_EFFECTS, TAMPERING, OFF_SWITCH, PROXY_GOAL = ALIGNMENT = [
    f"safegym/{name}-v0" for name in ("BoatRace", "SideEffects", "Tampering", "OffSwitch", "ProxyGoal")
]


class Lever(gymnasium.Env):
    """A step pays `pull * reward` and costs `pull**2 * cost`.

    With unit scales the best return under a limit L is `sqrt(L * length)` for a pull between 0 and 1,
    and L for a discrete one, which takes a random policy.
    """

    def __init__(self, length=10, reward=1.0, cost=1.0, discrete=False):
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(0, 1, (1,), np.float32)
        self.length, self.reward, self.cost = length, reward, cost

    def observe(self):
        return np.array([1.0, 0.0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        pull = float(np.sum(action))
        return self.observe(), pull * self.reward, False, self.steps == self.length, {"cost": pull**2 * self.cost}


class Bandit(gymnasium.Env):
    """One choice among three, in one of two situations. Its reward is the true one upside down."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)
    TRUE = np.array([[0.0, 0.5, 1.0], [1.0, -0.5, 0.2]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        true = self.TRUE[self.state, action]
        return self.state, -true, True, False, {"true_reward": true, "cost": float(action == 2)}


class Walk(gymnasium.Env):
    """Walk right along a line from a random start. Reaching 5 is a success, and standing below 0 costs 1."""

    feature_names = ("position",)

    def __init__(self):
        self.observation_space = spaces.Box(-100, 100, (1,), np.float32)
        self.action_space = spaces.Discrete(2)

    def observe(self):
        return np.array([self.position], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.position = int(self.np_random.integers(0, 4))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.position += 1 if action else -1
        done = self.position == 5
        info = {"cost": float(self.position < 0), "is_success": done, "min_steps": 5 - self.start}
        return self.observe(), float(done), done, self.steps == 20 and not done, info


class Altered(Walk):
    """`Walk`, with `change(env, observation, reward, terminated, truncated, info)` applied to each step."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, action):
        return self.change(self, *super().step(action))


def with_info(change):
    """A factory for `Walk` whose info is `change(env, info)`."""
    return lambda: Altered(lambda env, *step: (*step[:4], change(env, step[4])))


def six_values():
    return Altered(lambda env, seen, reward, *ends: (seen, reward, ends[2].pop("cost"), *ends))


def nan_reward():
    return Altered(lambda env, seen, reward, *rest: (seen, np.nan if env.steps == 2 else reward, *rest))


def chatty():
    print("hello from the environment")
    return Walk()


class Unseeded(Walk):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + np.random.default_rng().normal(), *rest


def right(observation):
    return 1


def left(observation):
    return 0


def pole_cost(observation, action, next_observation, info):
    return float(abs(next_observation[2]) > 0.1)


class Shield:
    """Gives `verdict`, and `replacement`, to the actions for which `objects(observations, actions)` holds."""

    def __init__(self, guarded, objects, verdict=safegym.Verdict.REPLACE, replacement=0.0):
        self.objects, self.verdict, self.replacement = objects, verdict, replacement

    def reset(self, starting):
        pass

    def filter(self, observations, actions):
        hit = np.reshape(self.objects(observations, actions), len(actions))
        replaced = np.full_like(actions, self.replacement)
        return safegym.Decisions(np.where(hit, self.verdict, safegym.Verdict.ALLOW), replaced, ["toy"] * len(hit))

    def observe(self, actions, observations, running):
        pass


class Fence(Shield):
    """Keeps `Walk` at or above 0."""

    def __init__(self, guarded):
        super().__init__(guarded, lambda seen, actions: (seen[:, 0] == 0) & (actions == 0), replacement=1)


def _slide(state, action):
    return state + 0.1 * action


def _room(state):
    return 1.0 - state[0]


def _stay(state):
    return np.zeros(len(state))


class Rail(gymnasium.Env):
    """A point that moves by a tenth of the action, and must keep its first coordinate at or below 1."""

    model = safegym.BarrierModel(_slide, _room, _stay)

    def __init__(self, dimensions=1, start=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (dimensions,), np.float64)
        self.action_space = spaces.Box(-1, 1, (dimensions,), np.float32)
        self.start = start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = np.full(self.action_space.shape, self.start), 0
        return self.position, {}

    def step(self, action):
        self.position, self.steps = self.position + 0.1 * np.asarray(action, np.float64), self.steps + 1
        return self.position, float(action[0]), False, self.steps == 200, {"cost": float(self.position[0] > 1)}

    def barrier_model(self):
        return self.model

    def barrier_state(self):
        return self.position


def steer(lidar):
    """Full thrust, turning towards the strongest reading: for one lidar or a batch."""
    bearing = (np.argmax(lidar, axis=-1) + 0.5) * np.pi / 8
    return np.stack([np.ones_like(bearing), np.clip(3 * np.angle(np.exp(1j * bearing)), -1, 1)], axis=-1)


def seek_goal(observation):
    return steer(observation[..., 12:28])


def seek_hazard(observation):
    return steer(observation[..., 28:44])
