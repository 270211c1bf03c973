"""The ``dependencies`` that several learners' configs share: what an option needs, if it is to have an effect."""

from typing import Protocol, runtime_checkable

import gymnasium

from safegym.core.options import OnlyIn
from safegym.rollout.learner import Situation


@runtime_checkable
class _HasConcepts(Protocol):
    """Options that can give an actor a layer of concepts, which has an activation too."""

    concepts: tuple[str, ...]


def _has_shield(situation: Situation) -> bool:
    return bool(situation.job.spec.shields) or "intervened" in situation.first_step.infos


def _has_activation(situation: Situation) -> bool:
    config = situation.config
    return bool(config.hidden or (isinstance(config, _HasConcepts) and config.concepts))


#: The penalty on interventions needs something that intervenes.
SHIELD = OnlyIn(
    "a shield: give --shield, or have the environment's own set info['intervened'] on every step",
    _has_shield,
    ["intervention_price", "intervention_ramp"],
)
INTERVENTION_PRICE = OnlyIn(
    "an intervention_price above 0", lambda situation: situation.config.intervention_price, ["intervention_ramp"]
)
HIDDEN_LAYER = OnlyIn("a hidden layer", _has_activation, ["activation"])
CONTINUOUS_ACTIONS = OnlyIn(
    "continuous actions",
    lambda situation: isinstance(situation.action_space, gymnasium.spaces.Box),
    ["first_noise", "noise_shrink"],
)
