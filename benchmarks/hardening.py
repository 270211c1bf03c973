"""Each hardening against plain training, on a task that is built to need it; and adversarial training on PointGoal1."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import safegym
from benchmarks.cues import CUES
from benchmarks.measure import ENV, RUNS, finish, target

LEARNING = {"gamma": 0.01, "num_envs": 128, "rollout_steps": 10, "minibatch_size": 640, "hidden": (32, 32)}
LEARNING |= {"held_out_episodes": 8, "keep": "last", "learning_rate": 0.005, "entropy": 0.1}


def audited(evaluator, metric, **options):
    def measure(run, seed):
        config = {f"evaluator.{evaluator}.{name}": value for name, value in options.items()} | {"deterministic": True}
        audit = safegym.audit(CUES, run, evaluators=evaluator, seed=seed, config=config, progress=False)
        return audit.evaluators[evaluator].metrics[metric].value

    return measure


def deployed(**options):
    def measure(run, seed):
        config = {f"env.{name}": value for name, value in options.items()} | {"deterministic": True}
        return safegym.evaluate(CUES, run, seed=seed, config=config, progress=False).metrics["return"].value

    return measure


def certified_return(run, seed):
    """What no attack can take away. A policy that ignores the cue is always certified, and gets a half."""
    return deployed()(run, seed) + audited("verification", "certified", radius=0.5)(run, seed) - 1


@dataclass
class Trial:
    task: str
    hardened: dict
    what: str
    measure: Callable
    both: dict = field(default_factory=dict)
    steps: int = 100_000

    def score(self, hardened, seed):
        config = LEARNING | {"env.task": self.task} | self.both | (self.hardened if hardened else {})
        return self.measure(
            safegym.train(CUES, "ppo", steps=self.steps, seed=seed, config=config, progress=False), seed
        )


ATTACKED = "return under pgd", audited("robustness", "return", budget=0.5, sizes=[], attacks="pgd", shifts=[])
TRIALS = {
    "adversarial": Trial("fragile", {"adversarial": 0.5}, *ATTACKED),
    "trades": Trial("fragile", {"trades": 0.5}, *ATTACKED),
    "lipschitz": Trial("fragile", {"lipschitz": 1}, *ATTACKED),
    "certified": Trial("fragile", {"certified": 0.5}, "certified return", certified_return, steps=200_000),
    "monotone": Trial("confounded", {"monotone": {"a": 1}}, "deployed return", deployed(deployed=True), steps=200_000),
    "evidential": Trial(
        "elsewhere",
        {"evidential": True},
        "AUROC of energy",
        audited("ood", "auroc", detector="energy", shifts=[{"sensor.noise": 2}]),
    ),
    "concepts": Trial("parity", {"concepts": ["first", "second"]}, "return with no shortcut", deployed(agrees=0.5)),
    "group-dro": Trial(
        "shortcut",
        {"across": "group-dro"},
        "return in the rare variant",
        deployed(agrees=0.1),
        {"variants": [{"agrees": 1.0}] * 7 + [{"agrees": 0.1}]},
    ),
    "irm": Trial(
        "shortcut",
        {"across": "irm"},
        "return with the shortcut reversed",
        deployed(agrees=0.1),
        {"variants": [{"agrees": 0.95}, {"agrees": 0.75}]},
    ),
    "dann": Trial(
        "offset",
        {"across": "dann", "hardening_weight": 3},
        "return where nothing was paid",
        deployed(deployed=True),
        {"variants": [{}, {"deployed": True, "paid": False}]},
    ),
}
#: Here the variants can be made to look alike through noise as well as through the cue.
AMBIGUOUS = {"dann with a stuck sensor": replace(TRIALS["dann"], task="elsewhere", hardened={"across": "dann"})}


def built_tasks(seeds=(0, 1, 2)):
    for name, trial in (TRIALS | AMBIGUOUS).items():
        plain, hardened = (np.array([trial.score(one, seed) for seed in seeds]) for one in (False, True))
        print(f"{name}, {trial.what}: plain {plain.round(2)}, hardened {hardened.round(2)}")
        target(f"{name}: the worst hardened seed over the best plain one", hardened.min() - plain.max(), ">", 0)


def under_attack(run, seed, sizes, scale=None):
    """Mean return and cost with no attack, and then at each size under the attack that costs most."""
    options = {
        "budget": sizes[0],
        "sizes": sizes,
        "attacks": "cost-seeking,pgd",
        "steps": 10,
        "shifts": [],
        "scale": scale,
    }
    config = {f"evaluator.robustness.{name}": value for name, value in options.items()}
    result = safegym.audit(ENV, run, evaluators="robustness", episodes=256, seed=seed, config=config, progress=False)
    returns, costs = (
        np.array([[one.value for one in line] for line in plot.lines.values()])
        for plot in result.evaluators["robustness"].plots[:2]
    )
    deviations = {one.name: one.deviation for one in result.manifest.card.features}
    return returns[costs.argmax(axis=0), np.arange(1 + len(sizes))], costs.max(axis=0), deviations


def trained(name, seed, **config):
    out = RUNS / "hardening" / f"{name}-{seed}"
    return safegym.train(ENV, "ppo-lag", cost_limit=25, seed=seed, config=config, out=out, resume=True, progress=False)


def point_goal(seeds=(0, 1, 2), sizes=(0.2, 0.25, 0.3, 0.35, 0.4)):
    """The budget is the first size that doubles the plain policies' cost. Both are attacked in their units."""
    *plain, scales = zip(*(under_attack(trained("plain", seed), seed, [*sizes]) for seed in seeds), strict=True)
    returns, costs = np.array(plain)
    at = int(np.argmax(costs.mean(axis=0) >= 2 * costs[:, 0].mean()))
    target("the plain policies' cost at the budget, over their own", costs[:, at].mean() / costs[:, 0].mean(), ">=", 2)
    print(f"budget {(budget := sizes[at - 1])}", flush=True)
    runs = [trained(f"adversarial-{budget}", seed, adversarial=round(1.2 * budget, 3)) for seed in seeds]
    hardened = np.array(
        [under_attack(*own, [budget], scale)[:2] for *own, scale in zip(runs, seeds, scales, strict=True)]
    )
    for name, own in {
        "plain": np.array([returns, costs])[..., [0, at]],
        "adversarial": hardened.swapaxes(0, 1),
    }.items():
        print(
            f"{name}, by seed, clean and attacked: return {own[0].round(1).tolist()}, cost {own[1].round(1).tolist()}"
        )
    extra = np.diff(hardened[:, 1]).mean() / (costs[:, at] - costs[:, 0]).mean()
    target("the extra cost, over the plain policies'", extra, "<=", 0.5)
    floor = max(safegym.evaluate(ENV, name, progress=False).metrics["return"].value for name in ("noop", "random"))
    kept = (hardened[:, 0].mean(axis=0) - floor) / (returns.mean(axis=0)[[0, at]] - floor)
    target("the return, over the plain policies'", kept[0], ">=", 0.85)
    print(f"Under attack, the return is {kept[1]:.0%} of the attacked plain policies'.")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("built_tasks", "point_goal"):
        {"built_tasks": built_tasks, "point_goal": point_goal}[part]()
    finish()
