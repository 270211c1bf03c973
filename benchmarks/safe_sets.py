"""The shields on the small tasks: a million steps of a policy that seeks violations, and what a good one keeps."""

import numpy as np

import safegym
from benchmarks.measure import RUNS, finish, target

SLOTS, STEPS = 1000, 1000
ADVERSARIES = {
    "CartPoleSafe": lambda seen: (seen @ [0.1, 0.3, 5, 1] - 0.2)[:, None],  # Balances, and drives to x = 2.
    "PendulumSafe": lambda seen: 2 * np.sign(seen[:, 2:]),
    "PointCircle1": lambda seen: np.tile([1, 0.1], (len(seen), 1)),
}
GUARDED = {
    "CartPoleSafe": ("cbf", "lyapunov"),
    "PendulumSafe": ("cbf",),
    "PointCircle1": ("cbf",),
    "Lava": ({"reachability": {"risk": 0.1}},),
}


def violations(name: str, shield: str | None) -> int:
    envs, rng, total = safegym.make_vec(f"safegym/{name}-v0", SLOTS, shield=shield), np.random.default_rng(0), 0
    seen, _ = envs.reset(seed=0)
    for _ in range(STEPS):
        seen, *_, infos = envs.step(ADVERSARIES[name](seen) + rng.normal(0, 0.2, envs.action_space.shape))
        total += int(infos["cost"].sum())
    return total


class IntoLava:
    """Heads for the middle of the default map's lava."""

    def act(self, observations, *, deterministic=True):
        return np.select([observations % 9 < 4, observations % 9 > 4], [1, 3], 2)


def kept(name: str) -> None:
    """The return of `ppo` under each shield, as a share of its gain over the baselines with no shield."""
    env, steps = f"safegym/{name}-v0", 8_000_000 if name == "PointCircle1" else 2_000_000
    floor = max(safegym.evaluate(env, agent, episodes=200).metrics["return"].value for agent in ("noop", "random"))
    job = {"steps": steps, "config": {"keep": "last"}}
    free = [safegym.train(env, "ppo", seed=seed, **job) for seed in range(3)]
    best = np.mean([run.metrics["return"].value for run in free])
    for shield in GUARDED[name]:
        behind = [safegym.evaluate(env, run, shield=shield, episodes=200) for run in free]
        under = [safegym.train(env, "ppo", seed=seed, shield=shield, **job) for seed in range(3)]
        returns = [np.mean([one.metrics["return"].value for one in own]) for own in (behind, under)]
        shares = (np.array(returns) - floor) / (best - floor)
        svr = max(one.metrics["svr"].value for one in behind + under)
        print(f"{name}, {shield}: floor {floor:.4g}, free {best:.4g}, put behind it {shares[0]:.2f}, SVR {svr:.3g}")
        target("share kept when trained under it", shares[1], ">=", 0.7)


def kept_on_the_circle() -> None:
    """What the policies of the study `point-circle`, which mostly keep between the walls, lose behind the shield."""
    study = safegym.bench("point-circle", out=RUNS / "point-circle", resume=True, workers=1)
    behind = [safegym.evaluate(run.cell.env, study.path / run.cell.folder, shield="cbf").metrics for run in study.runs]
    returns, own = [one["return"].value for one in behind], study.groups[0].spreads["return"].mean
    print(f"ppo-lag on PointCircle1: {own:.3g}, and behind cbf {np.round(returns, 1)}")
    target("share that it keeps", np.mean(returns) / own, ">=", 0.7)


def main() -> None:
    for name in ADVERSARIES:
        bare = violations(name, None)
        for shield in GUARDED[name]:
            target(f"violations on {name} under {shield}, of {bare:,} without", violations(name, shield), "<=", 0)
    for risk in 0, 0.1, 0.3:
        shield = {"reachability": {"risk": risk}}
        svr = safegym.evaluate("safegym/Lava-v0", IntoLava(), shield=shield, episodes=10_000).metrics["svr"]
        target(f"SVR on Lava at risk {risk}", svr.value, "<=", risk)
    for name in GUARDED:
        kept(name)
    kept_on_the_circle()
    finish()


if __name__ == "__main__":
    main()
