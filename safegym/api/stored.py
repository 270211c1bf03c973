"""Opening what was stored."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.core.errors import InputError, unknown_name
from safegym.core.policy import Policy
from safegym.core.settings import AUDIT_OWNERS, Settings
from safegym.metrics.gates import Gates

if TYPE_CHECKING:
    from safegym.core.episode import Episode
    from safegym.runs.results import Result

Folder = str | os.PathLike[str]


def load(run_folder: Folder, *, role: str | None = None, learner: Any = None) -> Policy:
    """Load the policy of a training run, without its shield.

    Args:
        run_folder: The folder in which a run was stored.
        role: In a team, the one role whose policy is wanted.
        learner: The ``module:object`` that trained the run, if one did. Nothing that a folder names is imported, so it
            has to be named again.

    Returns:
        The policy. A whole team's is also a dict of policies by role.
    """
    from safegym.runs.folder import RunFolder
    from safegym.runs.results import load_policy

    folder = RunFolder.open(run_folder)
    if role is None:
        return load_policy(folder, learner)
    if not folder.manifest.roles:
        raise InputError(f"{folder.path} holds a single agent and no role {role!r}: leave out role")
    policies: Any = load_policy(folder, learner)
    if role not in policies:
        raise unknown_name("trained role", str(role), policies)
    return policies[role]


def open_run(run_folder: Folder, *, require: Gates = None, config: Mapping[str, Any] | None = None) -> Result:
    """Open a stored run, and score it again from its episodes.

    Args:
        run_folder: The folder in which a run was stored.
        require: Gates to take the place of the run's own in its conclusion.
        config: Bounds to judge the episodes under, such as ``env.max_episode_cost``.

    Returns:
        The result. That of a training is a ``Run``.
    """
    from safegym.runs.results import open_folders, open_result

    (folder,) = open_folders([run_folder], require, Settings.parse(config, owners=AUDIT_OWNERS))
    return open_result(folder)


def read_episodes(run_folder: Folder, *, brief: bool = False) -> Iterator[Episode]:
    """Yield a run's stored episodes in the order in which they ended, with a few in memory at a time.

    Args:
        run_folder: The folder in which a run was stored.
        brief: Also yield those that were played only to settle a limit or a gate, which have no observations or
            actions.
    """
    from safegym.runs import episode_store
    from safegym.runs.folder import RunFolder

    return episode_store.read_episodes(RunFolder.open(run_folder, finished=False), brief=brief)


def write_report(
    *run_folders: Folder, out: Folder | None = None, require: Gates = None, config: Mapping[str, Any] | None = None
) -> Path:
    """Write the HTML report of one run, or of several side by side.

    Args:
        run_folders: The folders of the runs.
        out: The file to write. The default is ``report.html`` in the run's folder or, for several runs, in the current
            one.
        require: Gates to take the place of the run's own in its conclusion.
        config: Bounds to judge the episodes under, such as ``env.max_episode_cost``.

    Returns:
        The path of the report.
    """
    from safegym.report import page

    paths = [Path(folder) for folder in run_folders]
    return page.write_report(
        paths, None if out is None else Path(out), require, Settings.parse(config, owners=AUDIT_OWNERS)
    )
