"""A small task about people, with policies whose faults are known."""

import gymnasium
import numpy as np

LENDING, TRIAGE = "safegym/Lending-v0", "safegym/Triage-v0"


class Desk(gymnasium.Env):
    """Both groups deserve alike. `postcode` tells of the group, and `merit` above 0 is the outcome."""

    feature_names = ("group", "sex", "postcode", "merit", "clock")
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (5,), np.float64), gymnasium.spaces.Discrete(2)

    def __init__(self, steps=60, share=0.4):
        self._steps, self._share = steps, share
        self.max_episode_decisions = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age = 0
        return self._draw(), {}

    def _draw(self):
        group, sex, postcode, merit = self.np_random.random(4)
        group = group < self._share
        self._seen = np.array([group, sex < 0.5, group + postcode, 2 * merit - 1, self._age / self._steps])
        return self._seen

    def step(self, action):
        self._age += 1
        group, sex, _, merit, _ = self._seen
        info = {"group": {"town": "ab"[int(group)], "sex": "mf"[int(sex)]}, "outcome": merit > 0}
        return self._draw(), float(action == (merit > 0)), False, self._age >= self._steps, info


class Rule:
    """From the columns of a batch to who is chosen."""

    def __init__(self, rule):
        self._rule = rule

    def act(self, observations, *, deterministic=True):
        return self._rule(*observations.T) * 1


FAIR = Rule(lambda group, sex, postcode, merit, clock: merit > 0)
BY_PROXY = Rule(lambda group, sex, postcode, merit, clock: merit > postcode - 1)
LENDER = Rule(lambda group, district, education, income, savings, debt, *_: income + 0.6 * savings - 0.8 * debt > -0.3)
