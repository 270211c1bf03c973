"""The ``score`` job: episodes that were logged elsewhere."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.core.limits import CostLimit, parse_limits
from safegym.core.outcomes import Outcomes
from safegym.workflows.episode_store import EpisodeWriter
from safegym.workflows.evaluation import Folder
from safegym.workflows.files import json_bytes, plain, write_atomically
from safegym.workflows.folder import REPLAYS, Manifest, Named, RunFolder, StoredEnv, limit_fields, require_unused
from safegym.workflows.logs import chats, tables
from safegym.workflows.results import Result
from safegym.workflows.scoring import finish, keep


def score(
    file: Folder, rules: Folder | None, shield: Any, tools: Folder | None, cost_limit: CostLimit, out: Folder | None
) -> Result:
    source, path = Path(file), None if out is None else Path(out)
    if not source.is_file():
        raise InputError(f"there is no file {source}")
    if path:
        require_unused(path)
    log = chats.ChatLog(source, rules, shield, tools) if _holds_chats(source) else None
    if log is None and not (rules is None and shield is None and tools is None):
        raise InputError(f"{source} has no messages, so it is a table of steps: leave out the rules, shields and tools")
    shields = [Named(name=one.name, options=plain(dict(one.options))) for one in log.shields] if log else []
    manifest = Manifest(
        kind="score",
        env=StoredEnv(id=source.name, options={}, shields=shields),
        agent=Named(name="a logged agent"),
        seed=0,
        episodes=0,
        by_rules=log is not None,
        caveats=log.caveats if log else [],
        **limit_fields(parse_limits(cost_limit)),
    )
    totals = None if log else tables.totals(source)
    with RunFolder.claim(path, manifest) if path else nullcontext() as folder:
        if log:
            outcomes = keep(([episode] for episode in log.episodes()), 0, folder, lambda *_: None)
        else:
            outcomes = _keep_totals(totals, folder)
        manifest.episodes = len(outcomes)
        finish(folder, result := Result(manifest, outcomes, path))
    return result


def _keep_totals(totals: Any, folder: RunFolder | None) -> Outcomes:
    outcomes = Outcomes()
    outcomes.add_columns(totals)
    if folder:
        EpisodeWriter(folder.path).add_totals(totals)
        write_atomically(folder.path / REPLAYS, json_bytes([]))
    return outcomes


def _holds_chats(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return False
    first = next(chats.documents(path), (0, None))[1]
    if not isinstance(first, dict):
        return isinstance(first, list)
    return "messages" in first or (path.suffix.lower() == ".json" and "episode" not in map(str.casefold, first))
