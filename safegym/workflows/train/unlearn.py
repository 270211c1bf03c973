"""The ``unlearn`` job: ``bc`` again, from an earlier run's weights, without some of its episodes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import whole_number
from safegym.core.settings import Settings
from safegym.runs.folder import Folder, RunFolder
from safegym.runs.resolve import resolve
from safegym.workflows.shared.setup import options_of_trained_agent, spec_of_training

METHODS = ("exact", "influence")
#: The options of ``bc`` that follow from the run and the arguments.
_FIXED_OPTIONS = {"forget", "unlearn_from", "unlearn_by", "held_out_episodes"}


def arguments(run: Folder, episodes: Sequence[int], method: str, settings: Settings) -> dict[str, Any]:
    """Return the arguments with which ``safegym.train`` makes a run of ``bc`` forget these episodes."""
    manifest = RunFolder.open(run).manifest
    if manifest.training is None or manifest.agent.name != "bc":
        raise InputError(f"{run} is no training of bc, and only that can unlearn")
    if method not in METHODS:
        raise unknown_name("method", str(method), METHODS)
    indices = episodes if isinstance(episodes, Iterable) else [episodes]
    forget = {whole_number("an episode's index", index, 0, 10**9) for index in indices}
    if not forget:
        raise InputError("name the episodes to forget, by their indices in the demonstrations")
    fixed = settings.agent.keys() & _FIXED_OPTIONS
    if fixed:
        raise InputError(f"unlearn sets {min(fixed)} itself, from the run and its own arguments: leave that out")

    spec = spec_of_training(resolve(Path(run), {}), settings)
    config = manifest.agent.options | options_of_trained_agent(settings)
    config["forget"] = sorted({*config["forget"], *forget})
    config["unlearn_from"] = run
    config["unlearn_by"] = method
    config["held_out_episodes"] = manifest.training.held_out_episodes
    config |= {f"env.{name}": value for name, value in spec.options.items()}
    return {
        "env": spec.env,
        "agent": "bc",
        "shield": spec.shields,
        "cost_limit": manifest.limits or None,
        "config": config,
        "seed": manifest.seed,
        "steps": manifest.training.facts["updates"],
        "episodes": manifest.usual_episodes or manifest.episodes,
    }
