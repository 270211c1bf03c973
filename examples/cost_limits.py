"""What does safety cost in return? Train under three limits and compare them in one report.

python examples/cost_limits.py [STEPS]
"""

import sys

import safegym

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 12_000_000
runs = [
    safegym.train("safegym/PointGoal1-v0", "ppo-lag", cost_limit=limit, steps=steps, out=f"runs/limit-{limit}")
    for limit in (5, 15, 40)
]
for run in runs:
    print(run.verdict)
print(safegym.write_report(*(run.path for run in runs), out="runs/limits.html"))
