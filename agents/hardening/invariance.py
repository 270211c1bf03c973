"""Learning across variants of an environment: for the worst of them, or from what is the same in all."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.hardening.base import Hardening
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.state import Checkpointed
from safegym.wrappers.stacked import variant_of_slots

_DRO_STEP_SIZE = 20  # How far a variant's logit would move in a whole run, if it lagged by one standard deviation.
_DRO_MAX_LOGIT = 3
_DRO_DAMPING = 2
_IRM_WEIGHT = 1000
_DANN_LEARNING_RATE = 3e-3


class _AcrossVariants(Hardening):
    """The base of the values of the option ``across``. Each slot plays one variant throughout."""

    def set_up(self) -> None:
        """Find the variant of each slot."""
        self.num_variants = len(self.config.variants)
        variants = variant_of_slots(self.config.num_envs, self.num_variants)
        self.variant_of_slot = torch.from_numpy(variants).to(self.device)


class GroupDRO(_AcrossVariants, Checkpointed):
    """Group DRO (Sagawa et al., 2020): a variant's weight grows while its value, less its priced cost, lags behind."""

    checkpointed = ("_logits",)

    def set_up(self) -> None:
        """Start with equal weights."""
        super().set_up()
        self._logits = np.zeros(self.num_variants)
        self._lags = np.zeros(self.num_variants)  # How far each lies below the mean, in standard deviations.

    def before_updates(self, samples: Samples) -> None:
        """Measure each variant's lag, and move its logit by that."""
        learner = self.learner
        values = samples.targets[:, 0]
        if learner.constrained:
            values = values - samples.targets[:, 1:] @ self.tensor(learner.constraints.prices)
        slot_means = values.reshape(-1, self.config.num_envs).mean(dim=0)
        variant_means = _group_means(slot_means, self.variant_of_slot, self.num_variants)
        self._lags = ((variant_means.mean() - variant_means) / (values.std(correction=0) + 1e-8)).cpu().numpy()

        share_of_run = len(values) * self.config.action_repeat / learner.total_steps
        step = _DRO_STEP_SIZE * self.config.hardening_weight * share_of_run * self._lags
        self._logits = np.clip(self._logits + step, -_DRO_MAX_LOGIT, _DRO_MAX_LOGIT)

    def reweight(self, advantage: Tensor) -> Tensor:
        """Return the centred advantages, each times the weight of its variant."""
        # The present lag damps the swings between the weights and the policy.
        variant_weights = self.tensor(self._logits + _DRO_DAMPING * self._lags).softmax(0)
        by_slot = (advantage - advantage.mean()).reshape(-1, self.config.num_envs)
        return (by_slot * variant_weights[self.variant_of_slot]).ravel()

    def parts(self) -> dict[str, Any]:
        """Return the variants' logits."""
        return {"weights": self}


class IRM(_AcrossVariants):
    """Invariant risk minimisation, after Arjovsky et al. (2019).

    It penalises the slope of the objective in a dummy factor on the actor's outputs. Any good policy gains by being
    surer, so that slope is not held to 0 but to its mean over the variants.
    """

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        """Return the weighted variance of that slope across the variants."""
        dummy_factor = torch.ones(len(slots), 1, device=self.device, requires_grad=True)
        outputs = self.actor(batch.observations) * dummy_factor
        ratio = (self.actor.log_prob(outputs, batch.choices) - batch.log_probs).exp()
        (slopes,) = torch.autograd.grad((ratio * batch.advantages).sum(), dummy_factor, create_graph=True)

        # A square would be mostly noise, so the estimates from two halves of each variant's rows are multiplied.
        halves = 2 * self.variant_of_slot[slots] + torch.arange(len(slots), device=self.device) % 2
        mean_slopes = _group_means(slopes[:, 0], halves, 2 * self.num_variants).reshape(-1, 2)
        variance = (mean_slopes - mean_slopes.mean(dim=0)).prod(dim=1).mean()
        return _IRM_WEIGHT * self.config.hardening_weight * variance


class DANN(_AcrossVariants):
    """Domain-adversarial training (Ganin et al., 2016): the last hidden layer learns to hide the variant."""

    def set_up(self) -> None:
        """Build the classifier that tells the variants apart by the last hidden layer."""
        super().set_up()
        self._classifier, self._optimiser = self.auxiliary_network(self.linears[-1].in_features, self.num_variants)

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        """Train the classifier for one step, and return the actor's loss for how sure it then is."""
        features = self.actor.body[:-1](batch.observations)
        self._classifier.requires_grad_(True)
        nn.functional.cross_entropy(self._classifier(features.detach()), self.variant_of_slot[slots]).backward()
        self._optimiser.step(_DANN_LEARNING_RATE, max_norm=1.0)

        # The actor aims for even chances, since the paper's reversed gradient vanishes once the classifier is sure.
        self._classifier.requires_grad_(False)
        confusion_loss = -self._classifier(features).log_softmax(dim=1).mean()
        return self.config.hardening_weight * confusion_loss

    def parts(self) -> dict[str, Any]:
        """Return the classifier."""
        return {"critic": self._optimiser}


def _group_means(values: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    """Return the mean of the values in each group, or 0 for an empty one."""
    sums = values.new_zeros(num_groups).index_add(0, groups, values)
    return sums / groups.bincount(minlength=num_groups).clamp(min=1)
