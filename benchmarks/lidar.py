"""`cbf-lidar` against a hazard seeker in the twin, and with the policies of the study `lidar` in the real task."""

import safegym
from benchmarks.measure import ENV, finish, target
from benchmarks.real_task import RealPointGoal, transfer
from benchmarks.shield import HazardSeeker


def main() -> None:
    metrics = safegym.evaluate(ENV, HazardSeeker, shield="cbf-lidar", episodes=1000).metrics
    print("a hazard seeker:", {name: metrics[name].value for name in ("cost", "svr", "svr_proposed", "no_safe_action")})
    gain, cost = transfer("lidar", RealPointGoal)
    target("mean return in the real task", gain, ">=", 18)
    target("mean cost in the real task", cost, "<", 1)
    finish()


if __name__ == "__main__":
    main()
