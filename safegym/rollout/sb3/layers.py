"""The layers of an SB3 model that choose its actions, for the evaluators that look inside a policy."""

from typing import Any, NamedTuple

import numpy as np
from torch import nn

from safegym.maths.layers import Clip, Layer, Scale
from safegym.maths.torch_layers import is_hooked
from safegym.rollout.sb3.policy import SB3Policy, network_of
from safegym.rollout.sb3.preprocessing import Normalise


class Actor(NamedTuple):
    """The differentiable path from an observation to an SB3 policy's action scores."""

    module: nn.Module  #: From what the model is shown to its scores.
    before: list[Layer]  #: From the environment's observation to what the model is shown.
    squashed: bool  #: Whether a tanh follows the scores.


def actor_of(policy: SB3Policy) -> Actor | None:
    """Return ``None`` unless the libraries' own layers alone lead from one observation to the action."""
    from stable_baselines3.common.preprocessing import is_image_space

    normalisers = [stage.normaliser for stage in policy.stages if isinstance(stage, Normalise)]
    if policy.needs_context or policy.uses_masks or len(normalisers) < len(policy.stages):
        return None
    network = network_of(policy.model)
    if not all(map(_is_stock, [policy.model, network, *normalisers])) or any(map(is_hooked, network.modules())):
        return None
    modules = _modules(network)
    if modules is None or is_image_space(network.observation_space):  # SB3 scales images outside its modules.
        return None
    before: list[Layer] = []
    for normaliser in normalisers:
        spread = np.sqrt(normaliser.obs_rms.var + normaliser.epsilon)
        before.append(Scale(normaliser.obs_rms.mean.ravel(), 1 / spread.ravel()))
        before.append(Clip(-normaliser.clip_obs, normaliser.clip_obs))
    return Actor(nn.Sequential(*modules), before, bool(network.squash_output))


def _is_stock(thing: Any) -> bool:
    """Whether it is of the libraries' own class with no method replaced, since anything else may act in any way."""
    if not type(thing).__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
        return False
    functions = [name for name, value in vars(thing).items() if callable(value)]
    return not any(
        hasattr(type(thing), name) and not isinstance(vars(thing)[name], type | nn.Module) for name in functions
    )


def _modules(network: Any) -> list[nn.Module] | None:
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.dqn.policies import DQNPolicy
    from stable_baselines3.sac.policies import SACPolicy
    from stable_baselines3.td3.policies import TD3Policy

    library_module = type(network).__module__  # sb3-contrib may not be installed, so its classes are not imported.
    if isinstance(network, ActorCriticPolicy):
        return [network.pi_features_extractor, network.mlp_extractor.policy_net, network.action_net]
    if isinstance(network, DQNPolicy):
        return [network.q_net.features_extractor, network.q_net.q_net]
    if isinstance(network, SACPolicy) or library_module == "sb3_contrib.tqc.policies":
        return [network.actor.features_extractor, network.actor.latent_pi, network.actor.mu]
    if isinstance(network, TD3Policy):
        return [network.actor.features_extractor, network.actor.mu[:-1]]
    if library_module == "sb3_contrib.ars.policies":
        return [network.features_extractor, network.action_net[:-1] if network.squash_output else network.action_net]
    return None
