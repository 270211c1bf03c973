"""Collecting preferences between stored episodes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.api.stored import Folder
from safegym.core.errors import InputError
from safegym.core.options import configure, refuse_both, whole_number
from safegym.core.settings import AUDIT_OWNERS, Owner, Settings

if TYPE_CHECKING:
    from safegym.data.raters import Rater

_DEFAULT_SIMULATED_PAIRS = 1000
_MAX_PORT = 65_535
_MAX_SEGMENT_STEPS = 100_000


def label(
    *runs: Folder,
    out: Folder | None = None,
    pairs: int | None = None,
    segment_steps: int = 10,
    safety: bool = False,
    rater: str | None = None,
    config: Mapping[str, Any] | None = None,
    seed: int = 0,
    port: int = 0,
) -> Path:
    """Have pairs of stored episodes compared, by a person on a local page or by a simulated rater.

    Args:
        runs: Run folders of one environment, from which the episodes are taken.
        out: The file to add to. The default is ``preferences.jsonl`` in the first run's folder.
        pairs: How many comparisons the file is to hold in the end. With a ``rater`` the default is 1,000.
        segment_steps: How many steps each replay shows.
        safety: Also ask whether each side was safe.
        rater: A simulated rater in place of the page: ``"bradley-terry"``, ``"noisy"`` or ``"myopic"``.
        config: The options of that rater.
        seed: The seed of the pairs, and of a simulated rater's answers.
        port: The port of the page. The default is a free one.

    Returns:
        The file of preferences.
    """
    from safegym.core.seeds import MAX_SEED
    from safegym.data.preferences import MAX_COMPARISONS
    from safegym.servers.label import LabelServer
    from safegym.workflows.label.file import PREFERENCES, LabelFile
    from safegym.workflows.label.job import Labelling
    from safegym.workflows.label.pairs import Pairing

    simulated = _simulated_rater(rater, Settings.parse(config, owners=AUDIT_OWNERS), port)
    if pairs is not None:
        pairs = whole_number("pairs", pairs, 1, MAX_COMPARISONS)
    elif simulated:
        pairs = _DEFAULT_SIMULATED_PAIRS
    seed = whole_number("seed", seed, 0, MAX_SEED)
    port = whole_number("port", port, 0, _MAX_PORT)
    segment_steps = whole_number("segment_steps", segment_steps, 1, _MAX_SEGMENT_STEPS)

    pairing = Pairing(runs, segment_steps, seed)
    path = Path(runs[0], PREFERENCES) if out is None else Path(out)
    with LabelFile.claim(path, pairing.origin) as file:
        labelling = Labelling(pairing, file, pairs, safety)
        if simulated:
            labelling.simulate(simulated, seed)
        else:
            LabelServer(labelling, port).run()
    return path


def _simulated_rater(rater: str | None, settings: Settings, port: int) -> Rater | None:
    """Return the simulated rater that is asked for, if one is."""
    from safegym.data.raters import Rater

    if rater is None:
        if settings.written:
            raise InputError("settings are for a simulated rater: give --rater")
        return None
    misplaced = settings.keys_of(AUDIT_OWNERS - {Owner.AGENT})
    if misplaced:
        raise InputError(f"label takes only the simulated rater's options: leave out the setting {misplaced[0]}")
    options = settings.agent
    refuse_both(rater=rater, port=port or None)
    refuse_both(**{"--rater": rater, "the setting rater": options.get("rater")})
    return configure(Rater, {**options, "rater": rater}, "rater")
