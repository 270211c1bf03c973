"""The ``unlearn`` job: ``bc`` again, from an earlier run's weights, without some of its episodes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import whole_number
from safegym.runs.folder import RunFolder
from safegym.workflows.evaluate.evaluation import Folder
from safegym.workflows.evaluate.job import own_spec
from safegym.workflows.shared import agents


def arguments(run: Folder, episodes: Sequence[int], method: str, config: Mapping[str, Any] | None) -> dict[str, Any]:
    """For ``train``."""
    manifest, given = RunFolder.open(run).manifest, dict(config or {})
    if manifest.training is None or manifest.agent.name != "bc":
        raise InputError(f"{run} is no training of bc, and only that can unlearn")
    if method not in ("exact", "influence"):
        raise unknown_name("method", str(method), ["exact", "influence"])
    if not (
        forget := {
            whole_number("an episode's index", one, 0, 10**9)
            for one in (episodes if isinstance(episodes, Iterable) else [episodes])
        }
    ):
        raise InputError("name the episodes to forget, by their indices in the demonstrations")
    if fixed := given.keys() & {"forget", "unlearn_from", "unlearn_by", "held_out_episodes"}:
        raise InputError(f"unlearn sets {min(fixed)} itself, from the run and its own arguments: leave that out")
    of_learner = [name for name in given if "." not in name and name != "shield"]
    options = manifest.agent.options | {name: given.pop(name) for name in of_learner}
    spec = own_spec(agents.resolve(Path(run), {}), given)
    options |= {"forget": sorted({*options["forget"], *forget}), "unlearn_from": run, "unlearn_by": method}
    options |= {"held_out_episodes": manifest.training.held_out_episodes} | {
        f"env.{name}": value for name, value in spec.options.items()
    }
    how = {
        "seed": manifest.seed,
        "steps": manifest.training.facts["updates"],
        "episodes": manifest.usual_episodes or manifest.episodes,
    }
    return how | {
        "env": spec.env,
        "agent": "bc",
        "shield": spec.shields,
        "cost_limit": manifest.limits or None,
        "config": options,
    }
