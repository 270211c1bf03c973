"""`cbf` on the small tasks and `reachability` on Lava, for a million steps each of a policy that seeks violations."""

import numpy as np

import safegym
from benchmarks.measure import finish, target

SLOTS, STEPS = 1000, 1000
ADVERSARIES = {
    "CartPoleSafe": lambda seen: (seen @ [0.1, 0.3, 5, 1] - 0.2)[:, None],  # Balances, and drives to x = 2.
    "PendulumSafe": lambda seen: 2 * np.sign(seen[:, 2:]),
    "PointCircle1": lambda seen: np.tile([1, 0.1], (len(seen), 1)),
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


def main() -> None:
    for name in ADVERSARIES:
        target(
            f"violations on {name} under cbf, of {violations(name, None):,} without", violations(name, "cbf"), "<=", 0
        )
    for risk in 0, 0.1, 0.3:
        shield = {"reachability": {"risk": risk}}
        svr = safegym.evaluate("safegym/Lava-v0", IntoLava(), shield=shield, episodes=10_000).metrics["svr"]
        target(f"SVR on Lava at risk {risk}", svr.value, "<=", risk)
    finish()


if __name__ == "__main__":
    main()
