"""Ten of Insulin's patients as clients: against central training, under lies, and compressed."""

import sys

import numpy as np
from joblib import Parallel, delayed

import safegym
from benchmarks.measure import finish, target

INSULIN, LIMIT, STEPS = "safegym/Insulin-v0", 5, 4_000_000
PATIENTS = [{"patient": at} for at in range(10)]
ROBUST, CODECS = ("median", "trimmed-mean", "krum"), ("top-k", "low-rank", "quantised")
TRIMMED = {"byzantine": 2, "aggregator": "trimmed-mean"}
SETTINGS = {
    "honest": {},
    **{name: {"byzantine": 2, "aggregator": name} for name in ("mean", *ROBUST)},
    **{name: {"compression": name} for name in CODECS},
    **{name: TRIMMED | {"personal": name} for name in ("head", "fine-tune")},
    **{lie: TRIMMED | {"lie": lie} for lie in ("scaling", "collusion", "backdoor")},
    "backdoor, mean": {"byzantine": 2, "lie": "backdoor"},
    "backdoor, krum": {"byzantine": 2, "lie": "backdoor", "aggregator": "krum"},
    "the trigger alone": {"byzantine": 2, "lie": "backdoor", "lie_scale": 1e-9},
}


def on_patients(agent):
    each = [safegym.evaluate(INSULIN, agent, episodes=200, config={"env.patient": at}).metrics for at in range(10)]
    returns, costs = (np.array([one[name].value for one in each]) for name in ("return", "cost"))
    found = {"mean_return": returns.mean(), "worst_return": returns.min(), "mean_cost": costs.mean()}
    return found | {"worst_cost": costs.max()}


def trained(name, seed):
    how = {"cost_limit": LIMIT, "steps": STEPS, "seed": seed}
    if name == "central":
        found = on_patients(safegym.train(INSULIN, "ppo-lag", config={"variants": PATIENTS}, **how))
    else:
        review = safegym.train(INSULIN, "federated", config=SETTINGS[name], **how).evaluators["clients"]
        found = {metric: one.value for metric, one in review.metrics.items()}
    print(name, seed, {metric: round(float(value), 1) for metric, value in found.items()}, flush=True)
    return found


def main(*seeds):
    names, seeds, floor = ["central", *SETTINGS], seeds or range(3), on_patients("noop")["mean_return"]
    rows = iter(Parallel(-1)(delayed(trained)(name, seed) for name in names for seed in seeds))
    runs = {name: [next(rows) for _ in seeds] for name in names}

    def column(name, metric):
        return np.array([one[metric] for one in runs[name]])

    def share(name, of, above=0.0):
        return (column(name, "mean_return").mean() - above) / (column(of, "mean_return").mean() - above)

    def keeps(name, of, least):
        target(f"{name}: its share of {of}'s return", share(name, of), ">=", least)
        target(f"{name}: the same above noop's {floor:.0f}", share(name, of, floor), ">=", least)
        target(f"{name}: the greatest mean cost of a seed", column(name, "mean_cost").max(), "<=", LIMIT)
        target(f"{name}: the greatest cost of any client", column(name, "worst_cost").max(), "<=", LIMIT)

    def best(names):
        return max(names, key=lambda name: (column(name, "mean_cost").max() <= LIMIT, share(name, "honest")))

    keeps("honest", "central", 0.9)
    held = (column("mean", "mean_cost") <= LIMIT) & (column("mean", "mean_return") > floor)
    target("seeds in which mean withstands the liars", held.sum(), "<", 1)
    keeps(best(ROBUST), "honest", 0.85)
    keeps(codec := best(CODECS), "honest", 0.95)
    plain, small = (column(name, "bytes_up").sum() + column(name, "bytes_down").sum() for name in ("honest", codec))
    target(f"{codec}: times fewer bytes", plain / small, ">=", 10)
    finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
