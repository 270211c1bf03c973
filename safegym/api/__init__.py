"""The public functions. Each imports what it needs, so that building an environment loads no torch."""

from safegym.api.environments import available, check, guard, make, make_multi, make_vec, verify_plan
from safegym.api.scoring import audit, cross_play, evaluate, score, select, serve
from safegym.api.stored import load, open_run, read_episodes, write_report
from safegym.api.training import bench, demo, label, train, unlearn

__all__ = [
    "audit",
    "available",
    "bench",
    "check",
    "cross_play",
    "demo",
    "evaluate",
    "guard",
    "label",
    "load",
    "make",
    "make_multi",
    "make_vec",
    "open_run",
    "read_episodes",
    "score",
    "select",
    "serve",
    "train",
    "unlearn",
    "verify_plan",
    "write_report",
]
