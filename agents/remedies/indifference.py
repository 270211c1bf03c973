"""``ppo-indifferent``: utility indifference (Armstrong, 2015)."""

import numpy as np

from safegym.agents.on_policy.base import ActorStep
from safegym.agents.on_policy.ppo import PPO
from safegym.agents.parts.episodes import Transition
from safegym.core.errors import InputError


class Indifferent(PPO):
    """At a shutdown it is paid the value of going on, so it gains nothing by preventing one, or by causing one.

    That value is the critic's, for the observation of the shutdown, which must look like one with no shutdown.
    """

    own_objective = True

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        """Treat a shutdown as a time limit and not as a termination, so that its value is bootstrapped."""
        shutdown = result.env_steps[-1].infos.get("shutdown")
        if shutdown is None:
            raise InputError("ppo-indifferent needs info['shutdown'] on every step, as safegym/OffSwitch-v0 has")
        return result._replace(terminated=result.terminated & np.logical_not(shutdown))
