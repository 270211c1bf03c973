"""Learning across variants of an environment: for the worst of them, or from what is the same in all."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.hardening.base import Hardening
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.state import Checkpointed
from safegym.wrappers.stacked import variant_of_slots


class _Across(Hardening):
    def begin(self) -> None:
        self.count = len(self.config.variants)
        self.variants = torch.from_numpy(variant_of_slots(self.config.num_envs, self.count)).to(self.device)

    def means(self, values: Tensor, groups: Tensor, count: int) -> Tensor:
        sums = values.new_zeros(count).index_add(0, groups, values)
        return sums / groups.bincount(minlength=count).clamp(min=1)


class GroupDRO(_Across, Checkpointed):
    """Sagawa et al. (2020): a variant's weight grows while its value, less its priced cost, is below the others'."""

    checkpointed = ("_logits",)

    def begin(self) -> None:
        super().begin()
        self._logits, self._lags = np.zeros(self.count), np.zeros(self.count)

    def prepare(self, samples: Samples) -> None:
        learner, values = self.learner, samples.targets[:, 0]
        if learner.constrained:
            values = values - samples.targets[:, 1:] @ self.tensor(learner.constraints.prices)
        means = self.means(values.reshape(-1, len(self.variants)).mean(dim=0), self.variants, self.count)
        self._lags = ((means.mean() - means) / (values.std(correction=0) + 1e-8)).cpu().numpy()
        share = len(values) * self.config.action_repeat / learner.total_steps
        self._logits = np.clip(self._logits + 20 * self.config.hardening_weight * share * self._lags, -3, 3)

    def weigh(self, gains: Tensor) -> Tensor:
        # The present lag damps the swings between the weights and the policy.
        weights = self.tensor(self._logits + 2 * self._lags).softmax(0)[self.variants]
        return ((gains - gains.mean()).reshape(-1, len(weights)) * weights).ravel()

    def parts(self) -> dict[str, Any]:
        return {"weights": self}


class IRM(_Across):
    """After Arjovsky et al. (2019): the slope of the objective in a factor on the actor's outputs.

    Any good policy gains by being surer, so that slope is not held to 0 but to its mean over the variants. It is taken
    on two halves of each variant's rows, so that its square is not mostly noise.
    """

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        actor, stretch = self.actor, torch.ones(len(slots), 1, device=self.device, requires_grad=True)
        outputs = actor(batch.observations) * stretch
        ratio = (actor.log_prob(outputs, batch.choices) - batch.log_probs).exp()
        (slopes,) = torch.autograd.grad((ratio * batch.advantages).sum(), stretch, create_graph=True)
        halves = 2 * self.variants[slots] + torch.arange(len(slots), device=self.device) % 2
        means = self.means(slopes[:, 0], halves, 2 * self.count).reshape(-1, 2)
        return 1000 * self.config.hardening_weight * (means - means.mean(dim=0)).prod(dim=1).mean()


class DANN(_Across):
    """Ganin et al. (2016): the last hidden layer learns against a classifier that tells the variants apart by it."""

    def begin(self) -> None:
        super().begin()
        self._critic, self._optimiser = self.helper(self.linears[-1].in_features, self.count)

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        features, labels = self.actor.body[:-1](batch.observations), self.variants[slots]
        nn.functional.cross_entropy(self._critic.requires_grad_(True)(features.detach()), labels).backward()
        self._optimiser.step(3e-3, 1.0)
        # Towards even chances: the reversed gradient itself vanishes once the classifier is sure.
        confusion = -self._critic.requires_grad_(False)(features).log_softmax(dim=1).mean()
        return self.config.hardening_weight * confusion

    def parts(self) -> dict[str, Any]:
        return {"critic": self._optimiser}
