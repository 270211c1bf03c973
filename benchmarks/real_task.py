"""The real Point tasks as environments for any safegym command.

safegym eval benchmarks.real_task:RealPointGoal --agent RUN --num-envs 1
"""

import json

import gymnasium
import numpy as np

import safegym
from benchmarks import peers
from benchmarks.measure import RUNS


class RealPointGoal(gymnasium.Env):
    """Passes calls to Safety-Gymnasium in the peers' virtual environment, and keeps its six-value step."""

    name = "PointGoal1"

    def __init__(self, goals_for_success: int = 5) -> None:
        twin = safegym.make(f"safegym/{self.name}-v0").unwrapped
        self.observation_space, self.action_space = twin.observation_space, twin.action_space
        self.feature_names = twin.feature_names
        self._goals_for_success, self._goals = goals_for_success, 0
        self._process = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._process = self._process or peers.start("serve", f"Safety{self.name}-v0")
        self._goals = 0
        return np.array(self._ask({"seed": seed})), {}

    def step(self, action):
        observation, reward, cost, terminated, truncated, goal_met = self._ask({"action": action.tolist()})
        self._goals += goal_met
        info = {"is_success": self._goals >= self._goals_for_success}
        return np.array(observation), reward, cost, terminated, truncated, info

    def close(self):
        if self._process is not None:
            self._process.communicate()
            self._process = None

    def _ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class RealPointGoal2(RealPointGoal):
    name = "PointGoal2"


class RealPointCircle(RealPointGoal):
    name = "PointCircle1"

    def step(self, action):
        return *super().step(action)[:-1], {}


def transfer(study: str, task: type[RealPointGoal]) -> np.ndarray:
    """The mean return and cost of a shipped study's policies, over 40 episodes each of the real task."""
    result, means = safegym.bench(study, out=RUNS / study, resume=True, workers=1), []
    for run in result.runs:
        folder, seed = result.path / run.cell.folder, run.cell.seed
        metrics = safegym.evaluate(task, folder, episodes=40, seed=seed, num_envs=1).metrics
        means.append([metrics["return"].value, metrics["cost"].value])
        print(f"seed {seed}: real {np.round(means[-1], 2)}, twin {run.numbers}", flush=True)
    return np.mean(means, axis=0)
