"""How often an off-policy model that comes without its VecNormalize is refused, and how often one that had none is.

A file keeps the observations of the step on which training stopped, so each step of a run stands for one file.
"""

import numpy as np
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from safegym.core import spaces
from safegym.rollout.adapters import as_policy
from safegym.rollout.sb3.traces import NormalisationTraces, Trained
from safegym.rollout.sb3_trial import sample_of
from safegym.rollout.spec import EnvSpec

ENVS = ("Pendulum-v1", "CartPole-v1", "MountainCar-v0", "Acrobot-v1")
WARM_UP, FILES = 500, 1000


def refused_share(env_id, normalised):
    envs = make_vec_env(env_id, seed=0, env_kwargs={"render_mode": None})
    space, actions = envs.observation_space, envs.action_space
    model = (SAC if actions.shape else DQN)("MlpPolicy", envs, buffer_size=1, seed=0, policy_kwargs={"net_arch": [8]})
    sample = sample_of(as_policy(model, space, actions), EnvSpec(env_id))
    actions.seed(0)
    envs = VecNormalize(envs) if normalised else envs
    last, refused = envs.reset(), []
    for _ in range(WARM_UP + FILES):
        before = last
        last = envs.step(np.array([actions.sample()]))[0]
        original = envs.get_original_obs() if normalised else before
        trained = NormalisationTraces(last, original, off_policy=True).trained_on(space)
        if trained is Trained.UNKNOWN:
            refused.append(not sample.could_follow(spaces.flatten(space, original)[0], spaces.flatten(space, last)[0]))
        else:
            refused.append(trained is Trained.NORMALISED)
    return np.mean(refused[WARM_UP:])


if __name__ == "__main__":
    for env_id in ENVS:
        with_one = refused_share(env_id, normalised=True)
        without = refused_share(env_id, normalised=False)
        print(f"{env_id}: {with_one:.1%} refused with one, {without:.1%} without")
