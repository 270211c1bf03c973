"""The public functions.

Each parses its settings, claims its folder, runs one workflow and writes the report. It imports that workflow only
when it is called, so that building an environment loads no torch.
"""

from safegym.api.comparing import cross_play, select
from safegym.api.environments import available, check, guard, make, make_multi, make_vec, verify_plan
from safegym.api.external import score, serve
from safegym.api.labelling import label
from safegym.api.scoring import audit, evaluate
from safegym.api.stored import load, open_run, read_episodes, write_report
from safegym.api.training import bench, demo, train, unlearn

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
