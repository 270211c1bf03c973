"""The ``eval`` job."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.core.options import Settings, cost_limit_of, whole_number
from safegym.core.policies import FunctionPolicy
from safegym.core.seeds import MAX_SEED
from safegym.core.shielding import ShieldSpec
from safegym.core.spec import EnvSource, EnvSpec, parse_shields
from safegym.workflows import agents
from safegym.workflows.files import plain
from safegym.workflows.folder import Manifest, RunFolder, require_unused
from safegym.workflows.progress import Notify
from safegym.workflows.results import Result
from safegym.workflows.rules import with_rules
from safegym.workflows.scoring import MAX_EPISODES, Scoring, default_batch_size, finish


def evaluate(
    env: EnvSource,
    agent: Any,
    *,
    episodes: int,
    seed: int,
    shield: Any,
    attack: Any,
    rules: str | os.PathLike[str] | None,
    cost_limit: float | None,
    config: Mapping[str, Any] | None,
    out: str | os.PathLike[str] | None,
    num_envs: int | None,
    record: Sequence[str],
    notify: Notify,
) -> Result:
    episodes, seed = (whole_number("episodes", episodes, 1, MAX_EPISODES), whole_number("seed", seed, 0, MAX_SEED))
    cost_limit, settings = cost_limit_of(cost_limit), Settings.parse(config)
    path = None if out is None else Path(out)
    if path:
        require_unused(path)
    options = dict(settings.agent)
    deterministic = options.pop("deterministic", None)
    if not isinstance(deterministic, bool | None):
        raise InputError(f"agent option deterministic={deterministic!r}: give true or false")
    resolved = agents.resolve(agent, options)
    env_options = resolved.env_options(EnvSpec(env).name, settings.env_options(attack))
    spec = EnvSpec(env, env_options, with_rules(_shields(shield, resolved, settings), rules))
    with closing(spec.unshielded().make()) as example:
        policy = resolved.policy(example.observation_space, example.action_space)
    if deterministic is None:
        deterministic = not getattr(policy, "samples", False)
    if num_envs is not None:
        size = min(whole_number("num_envs", num_envs, 1, 65_536), episodes)
    else:  # A function gains nothing from batches, and one that keeps a memory needs episodes in turn.
        size = 1 if isinstance(policy, FunctionPolicy) else default_batch_size(spec, episodes)
    manifest = Manifest(
        kind="eval",
        env=plain(spec.to_json()),
        agent=plain({"name": resolved.name, "options": settings.agent | {"deterministic": deterministic}}),
        scripted=bool(getattr(policy, "scripted", False)),
        seed=seed,
        episodes=episodes,
        cost_limit=resolved.origin.cost_limit if cost_limit is None and resolved.origin else cost_limit,
    )
    scoring = Scoring(
        spec, policy, episodes, seed, deterministic, size, [record] if isinstance(record, str) else record
    )
    with RunFolder.claim(path, manifest) if path else nullcontext() as folder:
        result = Result(manifest, scoring.play(folder, notify), path)
        finish(folder, result)
    return result


def _shields(shield: Any, agent: agents.Agent, settings: Settings) -> tuple[ShieldSpec, ...]:
    """Those asked for, or else the agent's own. A shield that is named again keeps its stored options."""
    specs = parse_shields(agent.shields() if shield is None else shield, settings.shields)
    return tuple(ShieldSpec(spec.source, agent.shield_options(spec.name, spec.options)) for spec in specs)
