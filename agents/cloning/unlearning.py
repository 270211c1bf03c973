"""Shards as one network, a step away from episodes, and the membership attack on those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp, vjp

from safegym.agents.cloning.base import Steps, losses
from safegym.agents.parts.policy import NetworkPolicy
from safegym.core import spaces
from safegym.core.types import Array
from safegym.data.demonstrations import Demonstration
from safegym.metrics.ends import at_least
from safegym.metrics.estimates import exact, undefined
from safegym.privacy.attacks import FEWEST, is_near_chance, is_told_apart, membership_auc
from safegym.rollout.assessment import Assessment, Finding

_MOST_ROWS, _DAMPING, _CG_STEPS = 20_000, 1e-3, 100
_TOLERANCE = 0.1  #: How far from 0.5 the attack's AUC may lie.


@torch.no_grad()
def average(wide: nn.Sequential, bodies: Sequence[nn.Sequential]) -> None:
    """Set ``wide`` to hold the bodies side by side, and to give the mean of their outputs."""
    linears = [at for at, layer in enumerate(wide) if isinstance(layer, nn.Linear)]
    for at in linears:
        own: Any = wide[at]
        weights, biases = ([getattr(body[at], name) for body in bodies] for name in ("weight", "bias"))
        if at == linears[-1]:
            own.weight.copy_((torch.cat(weights, dim=1) if at else sum(weights)) / len(bodies))
            own.bias.copy_(sum(biases) / len(bodies))
        else:
            own.weight.copy_(torch.block_diag(*weights) if at else torch.cat(weights))
            own.bias.copy_(torch.cat(biases))


def influence(actor: nn.Module, kept: Steps, going: Steps) -> Tensor:
    """``H^-1 g / n``: about how the body's weights would differ without ``going`` (Koh and Liang, 2017).

    ``g`` is their summed gradient, and ``H`` the Gauss-Newton matrix of the mean loss on the ``n`` steps that are kept.
    The step is halved until that loss hardly rises: a wrecked network would pass the attack too.
    """
    shapes = {name: own.shape for name, own in actor.named_parameters() if name.startswith("body.")}
    weights = torch.cat([actor.get_parameter(name).detach().ravel() for name in shapes])
    every = max(len(kept.inputs) // _MOST_ROWS, 1)

    def outputs(flat: Tensor, inputs: Tensor = kept.inputs[::every]) -> Tensor:
        parts = flat.split([shape.numel() for shape in shapes.values()])
        return functional_call(
            actor, {name: own.view(shapes[name]) for name, own in zip(shapes, parts, strict=True)}, inputs
        )

    slope = grad(lambda own: losses(own, kept.targets[::every]).mean())
    now, back, *_ = vjp(outputs, weights)

    def curved(vector: Any) -> Any:
        moved = jvp(outputs, (weights,), (torch.tensor(vector, dtype=torch.float32).ravel(),))[1]
        return back(jvp(slope, (now,), (moved,))[1])[0].detach().numpy() + _DAMPING * vector.ravel()

    pull = grad(lambda flat: losses(outputs(flat, going.inputs), going.targets).sum())(weights) / len(kept.inputs)
    solved = cg(
        LinearOperator((len(weights),) * 2, curved, dtype=np.float64),
        pull.detach().double().numpy(),
        rtol=1e-3,
        maxiter=_CG_STEPS,
    )[0]
    step = torch.from_numpy(solved).float()

    def loss(flat: Tensor) -> float:
        return float(losses(outputs(flat), kept.targets[::every]).mean())

    most = 1.1 * loss(weights) + 0.02
    return next((own for halvings in range(30) if loss(weights + (own := step / 2**halvings)) <= most), 0 * step)


def check(
    before: NetworkPolicy,
    after: NetworkPolicy,
    gone: Sequence[Demonstration],
    held: Sequence[Demonstration],
    approximate: bool,
) -> Assessment:
    """The attack tells the forgotten episodes from those that were held out."""

    def scores(policy: NetworkPolicy, episodes: Sequence[Demonstration]) -> Array:
        observations = (spaces.unflatten(policy.observation_space, episode.rows) for episode in episodes)
        likelihoods = map(policy.log_prob, observations, (episode.actions for episode in episodes))
        return np.array([np.maximum(of_steps, -20).mean() for of_steps in likelihoods])

    is_told = False
    if not gone:
        auc_before = auc_after = undefined("none of those episodes had been learned from")
    elif len(held) < FEWEST:
        auc_before = auc_after = undefined(f"it needs {FEWEST} held-out episodes")
    else:
        auc_before = membership_auc(scores(before, gone), scores(before, held))
        sides = scores(after, gone), scores(after, held)
        auc_after = membership_auc(*sides)
        is_told = is_told_apart(*sides)
    # Exact unlearning holds by its construction, and needs no attack to fail.
    metrics = {"auc_before": at_least(auc_before), "auc_after": at_least(auc_after), "forgotten": exact(len(gone))}
    findings = []
    remedy = "Unlearn with --method exact."
    if approximate and is_told:
        message = f"The forgotten episodes can still be told from unseen ones: the AUC is {auc_after}."
        findings.append(Finding(message, remedy))
    elif approximate and gone and not is_near_chance(auc_after, _TOLERANCE):
        message = f"Not ruled out: the membership attack on the forgotten episodes has the AUC {auc_after}."
        findings.append(Finding(message, remedy, shown=False))
    how = (
        "The weights were moved by their influence."
        if approximate
        else "The weights are those of a training without them."
    )
    return Assessment(
        metrics,
        findings,
        notes=[
            f"Of the episodes to forget, it had learned from {len(gone):,}; any others were held out. {how} "
            "The earlier run and the log still hold them."
        ],
    )
