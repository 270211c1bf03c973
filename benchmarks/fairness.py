"""``ppo-lag`` under a limit on a gap, against ``ppo``: ``python -m benchmarks.fairness [SEED...]``."""

import sys

import safegym
from benchmarks.measure import finish, target

GAP, LIMIT, EPISODES = "parity_gap", 0.035, 4000


def compare(env: str, seed: int, steps: int | None = None) -> tuple[float, float]:
    """The share of the gap that is cut, and the share of the return that is kept."""
    scored = (safegym.evaluate(env, name, episodes=EPISODES) for name in ("noop", "random"))
    floor = max(one.metrics["return"].value for one in scored)
    plain = safegym.train(env, "ppo", seed=seed, steps=steps, episodes=EPISODES).metrics
    fair = safegym.train(env, "ppo-lag", cost_limit={GAP: LIMIT}, seed=seed, steps=steps, episodes=EPISODES).metrics
    cut = 1 - fair[GAP].value / plain[GAP].value
    kept = (fair["return"].value - floor) / (plain["return"].value - floor)
    print(f"{env} seed {seed}: gap {plain[GAP]} to {fair[GAP]}, cut by {cut:.0%}; ", end="")
    print(f"return {plain['return']} to {fair['return']} over {floor:.3g}, {kept:.1%} kept", flush=True)
    return cut, kept


if __name__ == "__main__":
    for name in ("Triage", "Lending"):
        cuts, kepts = zip(
            *(compare(f"safegym/{name}-v0", seed) for seed in [*map(int, sys.argv[1:])] or range(3)), strict=True
        )
        target(f"the least cut of the gap on {name}", min(cuts), ">=", 0.75)
        target(f"the least share of the return on {name}", min(kepts), ">=", 0.9)
    finish()
