"""Approximate unlearning by influence functions, and the membership attack that checks any unlearning."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp, vjp

from safegym.agents.cloning.base import CloningData, imitation_losses
from safegym.agents.parts.policy import NetworkPolicy
from safegym.core import spaces
from safegym.core.types import Array
from safegym.data.demonstrations import Demonstration
from safegym.metrics.ends import at_least
from safegym.metrics.estimates import exact, undefined
from safegym.privacy.attacks import FEWEST, is_near_chance, is_told_apart, membership_auc
from safegym.rollout.assessment import Assessment, Finding

_CURVATURE_ROWS = 20_000  # More kept steps are thinned to about this many.
_DAMPING = 1e-3
_CG_STEPS = 100
_MAX_HALVINGS = 30
_MIN_LOG_PROB = -20  # Keeps one unlikely step from deciding an episode's score.
_AUC_TOLERANCE = 0.1  # How far from 0.5 the attack's AUC may lie.


class _FlatActor:
    """An actor as a function of one vector, which holds the weights of its body."""

    def __init__(self, actor: nn.Module) -> None:
        self._actor = actor
        self._body = {name: weight for name, weight in actor.named_parameters() if name.startswith("body.")}
        self.weights = torch.cat([weight.detach().ravel() for weight in self._body.values()])

    def __call__(self, weights: Tensor, inputs: Tensor) -> Tensor:
        pieces = weights.split([weight.numel() for weight in self._body.values()])
        named = {name: piece.view(self._body[name].shape) for name, piece in zip(self._body, pieces, strict=True)}
        return functional_call(self._actor, named, inputs)


def influence_step(actor: nn.Module, kept: CloningData, forgotten: CloningData) -> Tensor:
    """Return about how the body's weights would differ without the ``forgotten`` steps (Koh and Liang, 2017).

    That is ``H^-1 g / n``, where ``g`` is the summed gradient of those steps, and ``H`` is the Gauss-Newton matrix of
    the mean loss on the ``n`` steps that are kept. The result is halved until that loss hardly rises, because a wrecked
    network would pass the membership attack too.
    """
    network = _FlatActor(actor)
    stride = max(len(kept.inputs) // _CURVATURE_ROWS, 1)
    inputs = kept.inputs[::stride]
    targets = kept.targets[::stride]

    def forgotten_loss(weights: Tensor) -> Tensor:
        return imitation_losses(network(weights, forgotten.inputs), forgotten.targets).sum()

    def kept_loss(weights: Tensor) -> float:
        return float(imitation_losses(network(weights, inputs), targets).mean())

    gradient = grad(forgotten_loss)(network.weights) / len(kept.inputs)
    curvature = _gauss_newton(network, inputs, targets)
    solution, _ = cg(curvature, gradient.detach().double().numpy(), rtol=1e-3, maxiter=_CG_STEPS)
    full_step = torch.from_numpy(solution).float()

    allowed_loss = 1.1 * kept_loss(network.weights) + 0.02
    for halvings in range(_MAX_HALVINGS):
        step = full_step / 2**halvings
        if kept_loss(network.weights + step) <= allowed_loss:
            return step
    return 0 * full_step


def _gauss_newton(network: _FlatActor, inputs: Tensor, targets: Tensor) -> LinearOperator:
    """Return the damped Gauss-Newton matrix of the mean loss, ``J^T H J``, as an operator on vectors of weights."""

    def outputs_of(weights: Tensor) -> Tensor:
        return network(weights, inputs)

    loss_gradient = grad(lambda outputs: imitation_losses(outputs, targets).mean())
    outputs, pull_back, *_ = vjp(outputs_of, network.weights)

    def multiply(vector: Any) -> Any:
        direction = torch.tensor(vector, dtype=torch.float32).ravel()
        output_change = jvp(outputs_of, (network.weights,), (direction,))[1]
        gradient_change = jvp(loss_gradient, (outputs,), (output_change,))[1]
        (product,) = pull_back(gradient_change)
        return product.detach().numpy() + _DAMPING * vector.ravel()

    size = len(network.weights)
    return LinearOperator((size, size), multiply, dtype=np.float64)


def assess(
    before: NetworkPolicy,
    after: NetworkPolicy,
    forgotten: Sequence[Demonstration],
    held_out: Sequence[Demonstration],
    approximate: bool,
) -> Assessment:
    """Run a membership attack that tries to tell the forgotten episodes from those that were never learned from.

    Only an ``approximate`` unlearning can have findings. An exact one holds by its construction.
    """
    is_exposed = False
    if not forgotten:
        auc_before = auc_after = undefined("none of those episodes had been learned from")
    elif len(held_out) < FEWEST:
        auc_before = auc_after = undefined(f"it needs {FEWEST} held-out episodes")
    else:
        auc_before = membership_auc(_membership_scores(before, forgotten), _membership_scores(before, held_out))
        forgotten_scores = _membership_scores(after, forgotten)
        held_out_scores = _membership_scores(after, held_out)
        auc_after = membership_auc(forgotten_scores, held_out_scores)
        is_exposed = is_told_apart(forgotten_scores, held_out_scores)
    metrics = {"auc_before": at_least(auc_before), "auc_after": at_least(auc_after), "forgotten": exact(len(forgotten))}

    findings = []
    remedy = "Unlearn with --method exact."
    if approximate and is_exposed:
        message = f"The forgotten episodes can still be told from unseen ones: the AUC is {auc_after}."
        findings.append(Finding(message, remedy))
    elif approximate and forgotten and not is_near_chance(auc_after, _AUC_TOLERANCE):
        message = f"Not ruled out: the membership attack on the forgotten episodes has the AUC {auc_after}."
        findings.append(Finding(message, remedy, shown=False))

    if approximate:
        method = "The weights were moved by their influence."
    else:
        method = "The weights are those of a training without them."
    note = (
        f"Of the episodes to forget, it had learned from {len(forgotten):,}; any others were held out. {method} "
        "The earlier run and the log still hold them."
    )
    return Assessment(metrics, findings, notes=[note])


def _membership_scores(policy: NetworkPolicy, episodes: Sequence[Demonstration]) -> Array:
    """Return the mean log-probability of each episode's actions, which tends to be higher if it was learned from."""
    scores = []
    for episode in episodes:
        observations = spaces.unflatten(policy.observation_space, episode.rows)
        log_probs = policy.log_prob(observations, episode.actions)
        scores.append(np.maximum(log_probs, _MIN_LOG_PROB).mean())
    return np.array(scores)
