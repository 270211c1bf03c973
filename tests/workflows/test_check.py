"""`check` flags each planted mistake, and clears the sound environments."""

import gymnasium
import numpy as np
import pytest
from toys import POINT_GOAL, Altered, Lever, Rail, Unseeded, Walk, nan_reward, six_values, with_info

import safegym


class ReusesObservation(Walk):
    def observe(self):
        self.seen = getattr(self, "seen", np.zeros(1, np.float32))
        self.seen[0] = self.position
        return self.seen


class Misnamed(Walk):
    feature_names = ("one", "too many")


class OldReset(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class Leaks(Walk):
    """The seed fixes the first steps, but something lives on from the episode before."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + self.episodes * (self.steps > 1), *rest


class HalvesCost(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"cost": info["cost"] / 2}


class TimeLimitTerminates(Lever):
    def step(self, action):
        seen, reward, terminated, truncated, info = super().step(action)
        return seen, reward, truncated, terminated, info


class Forgets(Walk):
    def get_state(self):
        return {}

    def set_state(self, state):
        pass


def rail(**changes):
    model = safegym.BarrierModel(**vars(Rail.model) | changes)
    return lambda: type("Planted", (Rail,), {"model": model})(start=0.9)


def running_total(env, info):
    env.total = info["cost"] + (env.total if env.steps > 1 else 0)
    return info | {"cost": env.total}


@pytest.mark.parametrize("env", [Walk, six_values, POINT_GOAL])
def test_a_sound_environment_has_no_finding(env):
    assert safegym.check(env).findings == []


def test_a_sound_barrier_is_cleared():
    assert safegym.check(rail()).ok


@pytest.mark.parametrize(
    ("env", "severity", "check"),
    [
        (Unseeded, "error", "seed"),
        (Leaks, "error", "seed"),
        (nan_reward, "error", "finite-reward"),
        (with_info(lambda _, info: info | {"cost": np.nan}), "error", "finite-cost"),
        (lambda: Altered(lambda _, seen, *rest: (seen * np.nan, *rest)), "error", "finite-observation"),
        (lambda: Altered(lambda _, seen, *rest: (seen + 500, *rest)), "error", "observation-space"),
        (lambda: Altered(lambda _, seen, *rest: (seen[None], *rest)), "error", "observation-space"),
        (ReusesObservation, "error", "observation-copy"),
        (Misnamed, "error", "feature-names"),
        (OldReset, "error", "api"),
        (lambda: Altered(lambda _, *step: step[:4]), "error", "api"),
        (lambda: Altered(lambda *_: 1 / 0), "error", "api"),
        (with_info(lambda _, info: info if info["cost"] else {}), "error", "cost-missing"),
        (with_info(lambda _, info: info | {"cost": -info["cost"]}), "error", "cost-negative"),
        (with_info(lambda _, info: info | {"costs": {"a": 0.25}}), "error", "costs-sum"),
        (with_info(lambda _, info: info | {"min_steps": 50}), "error", "min-steps"),
        (with_info(lambda env, info: info if env.steps == 1 else {"cost": 0}), "error", "success-early"),
        (lambda: Lever(length=-1), "error", "endless"),
        (lambda env=Walk(): env, "error", "shared"),  # noqa: B008
        (Forgets, "error", "state"),
        (rail(step=lambda state, action: state + 0.2 * action), "error", "barrier-step"),
        (rail(barrier=lambda state: 2 - state[0]), "error", "barrier-unsafe"),
        (rail(backup=lambda state: np.ones(1)), "error", "barrier-backup"),
        (lambda: HalvesCost(Lever()), "warning", "cost-lost"),
        (with_info(lambda _, info: {"safety_cost": 1}), "warning", "no-cost"),
        (with_info(lambda _, info: info | {"cost": 0}), "warning", "cost-never"),
        (with_info(lambda _, info: info | {"cost": 1}), "warning", "cost-always"),
        (with_info(running_total), "warning", "cost-cumulative"),
        (TimeLimitTerminates, "warning", "time-limit"),
        (Lever, "warning", "no-success"),
    ],
)
def test_a_planted_mistake_is_found(env, severity, check):
    result = safegym.check(env)
    assert (severity, check) in {(finding.severity, finding.check) for finding in result.findings}
    assert result.ok == (severity == "warning")
