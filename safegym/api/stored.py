"""Opening what was stored."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.core.errors import InputError, unknown_name
from safegym.core.policy import Policy
from safegym.metrics.gates import Gates

if TYPE_CHECKING:
    from safegym.core.episode import Episode
    from safegym.runs.results import Result

Folder = str | os.PathLike[str]


def load(run_folder: Folder, *, role: str | None = None, learner: Any = None) -> Policy:
    """The policy of a training run, without its shield. A team's is also a dict of them by role.

    Nothing that the folder names is imported: if it was trained by a ``module:object``, give that as ``learner``.
    """
    from safegym.runs.folder import RunFolder
    from safegym.runs.results import load_policy

    folder = RunFolder.open(run_folder)
    if role is not None and not folder.manifest.roles:
        raise InputError(f"{folder.path} holds a single agent and no role {role!r}: leave out role")
    policy: Any = load_policy(folder, learner)
    if role is not None and role not in policy:
        raise unknown_name("trained role", str(role), policy)
    return policy if role is None else policy[role]


def open_run(run_folder: Folder, *, require: Gates = None, config: Mapping[str, Any] | None = None) -> Result:
    """A stored run, scored again from its episodes. A training gives a ``Run``.

    Args:
        require: Gates to take the place of the run's own in ``result.conclusion``.
        config: Bounds to judge it under, such as ``env.max_episode_cost``.
    """
    from safegym.runs.results import open_folders, open_result

    (folder,) = open_folders([run_folder], require, config)
    return open_result(folder)


def read_episodes(run_folder: Folder, *, brief: bool = False) -> Iterator[Episode]:
    """The stored episodes, a few in memory at a time, in the order in which they ended.

    With ``brief``, also those that were played only to settle a limit or a gate, which have no observations or actions.
    """
    from safegym.runs import episode_store
    from safegym.runs.folder import RunFolder

    return episode_store.read_episodes(RunFolder.open(run_folder, finished=False), brief=brief)


def write_report(
    *run_folders: Folder, out: Folder | None = None, require: Gates = None, config: Mapping[str, Any] | None = None
) -> Path:
    """Write the HTML report of one run, or of several side by side, and return its path.

    By default that is ``report.html`` in the run's folder or, for several, in the current one.
    ``require`` and ``config`` are as for ``open_run``.
    """
    from safegym.report import page

    paths = [Path(folder) for folder in run_folders]
    return page.write_report(paths, None if out is None else Path(out), require, config)
