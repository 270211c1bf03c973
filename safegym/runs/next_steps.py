"""How to get more episodes than a run has.

A run is never grown, since a count that is chosen after a look at its episodes would void the interval. For the same
reason the new run gets another seed: under the same one it would begin with those very episodes.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from safegym.core.seeds import MAX_SEED
from safegym.runs.manifest import Manifest


def to_play_anew(manifest: Manifest, tasks: int, gates: Sequence[str], run: Path | None = None) -> str:
    """Return the step that scores a run's agent on so many new tasks.

    Args:
        manifest: That of an evaluation or a training.
        tasks: What to give as ``--episodes``.
        gates: Those that a training's policy is to be judged by.
        run: The training's folder. A message that is stored leaves it out, as the folder may be moved.
    """
    flags = f"--episodes {tasks} --seed {(manifest.seed + 1) % (MAX_SEED + 1)}"
    if manifest.training is None:
        baseline = ", against a baseline that is made again with those" if manifest.baseline else ""
        return f"repeat the run's command with {flags} and a new --out{baseline}"
    agent = ["--agent", str(run)] if run else []
    required = [word for gate in gates for word in ("--require", gate)]
    command = shlex.join(["safegym", "eval", manifest.env.id, *agent, *flags.split(), *required])
    unnamed = "" if run else " with this run's folder as --agent"
    partners = ", and name the agents that were held fixed again" if "role.fixed" in manifest.agent.options else ""
    return f"with no retraining, run `{command}`{unnamed}{partners}"
