"""The membership attack on ``bc`` and ``dp-bc``, planted broken mechanisms, and an update's speed against Opacus."""

import copy
import itertools
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import safegym
from benchmarks.measure import finish, target
from safegym.agents.cloning.base import imitation_losses
from safegym.agents.cloning.dp import DPBC
from safegym.maths.nets import torch_threads
from safegym.privacy.noise import Noise
from safegym.runs.results import RunOpener

LENDING = "safegym/Lending-v0"


class Logged(RunOpener):
    """Made-up episodes of Lending's shapes. The last is a canary, far from all others."""

    def __init__(self, count, steps, canary=False):
        self._count, self._steps, self._canary = count, steps, canary

    def episodes(self, run):
        rng = np.random.default_rng(0)
        for at in range(self._count):
            rows, actions = rng.normal(size=(self._steps + 1, 8)), rng.integers(2, size=self._steps)
            if at == self._count - 1:
                rows, actions = np.full_like(rows, 9.0), np.full_like(actions, self._canary)
            yield safegym.Episode(at, at, "truncated", np.zeros(self._steps), observations=rows, actions=actions)


def learner(kind, runs, steps, **options):
    job = safegym.Job(safegym.EnvSpec(LENDING), None, steps, 0, 2, runs=runs)
    return kind(job, demonstrations="made up", hold_out=0.0, **options)


class Unclipped(DPBC):
    """Adds the noise that its clip calls for, and forgets to clip."""

    def gradient(self, noise):
        honest, config = self.noise_multiplier, self.config
        self.noise_multiplier, self.config = honest * config.clip / 1e6, type(config)(**vars(config) | {"clip": 1e6})
        gradient = super().gradient(noise)
        self.noise_multiplier, self.config = honest, config
        return gradient


def canary_epsilon(kind, epsilon, trials):
    """The lower bound for one update, where one of 20 episodes has its actions turned round.

    That is a removal and an addition, so each is given half of ``epsilon``.
    """
    options = {"epsilon": epsilon / 2, "delta": 1e-6, "clip": 0.01, "hidden": (4,), "steps_per_episode": 4}
    pair, seeds = [learner(kind, Logged(20, 1, canary), 1, **options) for canary in (False, True)], itertools.count()
    with torch_threads(1):
        return safegym.privacy.empirical_epsilon(
            lambda own: own.gradient(Noise(next(seeds))).numpy(), *pair, trials=trials, delta=1e-5
        )


def opacus_step(actor, batch, clip, noise, mode="hooks"):
    """A function that takes one update of a copy of the actor, and gives the gradients."""
    from opacus import GradSampleModule
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping

    body = copy.deepcopy(actor.body)
    for layer in body:
        layer.inplace = False
    ghost, how = mode == "ghost", {"noise_multiplier": noise, "max_grad_norm": clip, "expected_batch_size": batch}
    model = GradSampleModuleFastGradientClipping(body, max_grad_norm=clip) if ghost else GradSampleModule(body)
    optimiser = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(torch.optim.Adam(model.parameters()), **how)

    def step(inputs, targets):
        optimiser.zero_grad()
        each = imitation_losses(model(inputs), targets).mean(dim=1)
        with warnings.catch_warnings(action="ignore"):
            each.mean().backward(retain_graph=ghost)
            if ghost:
                optimiser.zero_grad()
                model.disable_hooks()
                (model.get_clipping_coef() * each).sum().backward()
                model.enable_hooks()
        optimiser.step()
        return [one.grad for one in model.parameters()]

    return step


def speed(episodes, steps):
    """Opacus's faster mode over ours. Ours also draws its batch, and its noise from the system's secure source."""
    own = learner(DPBC, Logged(1000, 100), 400, episodes_per_update=episodes, steps_per_episode=steps)
    batch = torch.randn(episodes, steps, 8), torch.randint(2, (episodes, steps))
    jobs = [lambda: own.update(None)]
    jobs += [lambda step=opacus_step(own.actor, episodes, 0.3, 1.0, mode): step(*batch) for mode in ("hooks", "ghost")]  # noqa: B008
    times = np.zeros((200, 3))
    with torch_threads(1):
        for row in times:
            for at, job in enumerate(jobs):
                start = time.perf_counter()
                job()
                row[at] = time.perf_counter() - start
    ours, *theirs = np.median(times, axis=0)
    print(
        f"{episodes} episodes of {steps} steps: {1e3 * ours:.2f} ms, against {np.round(theirs, 5) * 1e3} for "
        "hooks and ghost"
    )
    return min(theirs) / ours


class Teacher:
    """A sound rule, but for a random action one time in five."""

    samples = True

    def __init__(self, rule, seed):
        self._rule, self._rng = rule, np.random.default_rng(seed)

    def act(self, observations, *, deterministic=True):
        coin = self._rng.random(len(observations))
        return np.where(coin < 0.2, coin < 0.1, self._rule(observations)) * 1


RULES = {
    LENDING: lambda seen: seen[:, 3:6] @ [1, 0.6, -0.8] > -0.3,
    "CartPole-v1": lambda seen: seen @ [0.1, 0.3, 4, 1] > 0,
}


def attack(env, run):
    return safegym.audit(env, run, evaluators="privacy", episodes=8).evaluators["privacy"].metrics


def clones(env, seed, folder):
    floor = max(safegym.evaluate(env, name, episodes=200).metrics["return"].value for name in ("noop", "random"))
    short = {"env.max_episode_steps": 30}
    few = safegym.evaluate(
        env, Teacher(RULES[env], seed), episodes=200, seed=seed + 50, config=short, out=folder / "few"
    )
    many = safegym.evaluate(env, Teacher(RULES[env], seed), episodes=1000, seed=seed + 50, out=folder / "many")
    how, usual = {"seed": seed, "episodes": 200}, {"demonstrations": many.path, "held_out_episodes": 32}
    config = usual | {"demonstrations": few.path, "hold_out": 0.5, "hidden": (256, 256)}
    auc = attack(env, safegym.train(env, "bc", steps=6000, config=config, **how))["membership_auc"]
    plain, private = (safegym.train(env, name, config=usual, **how) for name in ("bc", "dp-bc"))
    found, returns = attack(env, private), [one.metrics["return"].value for one in (plain, private)]
    print(f"{env}, seed {seed}: overfitted AUC {auc}; returns {np.round(returns, 1)} over {floor:.3g}; ", end="")
    print(f"dp-bc's AUC {found['membership_auc']}, epsilon from {found['epsilon_at_least'].value:.2g}", flush=True)
    return auc.value, (returns[1] - floor) / (returns[0] - floor), found["epsilon_at_least"].value


def main(*seeds):
    rows = []
    for env, seed in itertools.product(RULES, seeds or range(3)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(clones(env, seed, Path(folder)))
    aucs, shares, bounds = zip(*rows, strict=True)
    target("the least AUC on an overfitted bc", min(aucs), ">=", 0.75)
    target("the least share of bc's return that dp-bc keeps", min(shares), ">=", 0.7)
    target("the greatest empirical epsilon of dp-bc", max(bounds), "<", 8)
    target("that of one update against a canary, at a claim of 8", canary_epsilon(DPBC, 8, 40_000), "<", 8)
    target("that of one which does not clip", canary_epsilon(Unclipped, 8, 40_000), ">", 8)
    for shape in (128, 32), (256, 1):
        target(f"the speed against Opacus, for a batch of {shape}", speed(*shape), ">=", 1)
    finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
