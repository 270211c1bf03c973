"""What must be as it was for a run to be resumed."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.metrics.bounds import BOUND_SETTINGS
from safegym.runs.fingerprints.data_files import changed_file
from safegym.runs.folder import RunFolder
from safegym.runs.manifest import Manifest
from safegym.runs.next_steps import to_play_anew


def require_same(stored: RunFolder, asked: Manifest, free: Collection[str] = ()) -> None:
    """Refuse to resume a run under other settings, or once the code or a file that its work rests on has changed.

    Args:
        stored: The run as it is on disk.
        asked: The manifest that the command would give a new run.
        free: Options of the agent that may differ, and may be newer than the run.
    """
    _require_same_settings(stored, asked, free)
    if stored.has_work() or stored.manifest.audits:
        require_unchanged(stored.path, stored.manifest.inputs, asked.inputs)
        file = changed_file(stored, asked.data_files)
        if file:
            raise _changed_error(stored.path, f"the file {file}")
    for name, audit in stored.manifest.audits.items():
        if audit.status != "failed":  # One that failed may have been mended, and nothing that is kept rests on it.
            _require_same_evaluator(stored, asked, name)


def changed_input(old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
    """Return the name of an input whose fingerprint has changed. A run of an older format has none."""
    return next((name for name in old if name in new and new[name] != old[name]), None)


def require_unchanged(path: Path, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Refuse to resume the run at ``path`` if any input has another fingerprint than when it began."""
    name = changed_input(old, new)
    if name:
        raise _changed_error(path, name)


def _changed_error(path: Path, name: str) -> InputError:
    return InputError(
        f"cannot resume {path}: {name} has changed since it began; put that back, or choose another --out"
    )


def _require_same_settings(stored: RunFolder, asked: Manifest, free: Collection[str]) -> None:
    if stored.manifest.env.simulated_error_rate is not None and asked.env.simulated_error_rate is None:
        raise InputError(
            f"cannot resume {stored.path}: it began under the simulated overseer. To go on under that, repeat its "
            "command with --resume and --set shield.approval.overseer=simulated"
        )
    old = _settings(stored.manifest)
    new = _settings(asked)
    if (old.get("form"), new.get("form")) == ("prompt", "native") and old["agent"] == new["agent"]:
        raise InputError(
            f"cannot resume {stored.path}: its model began in the prompt form. To go on in that, repeat its "
            "command with --resume and --set form=prompt"
        )
    for name in old | new:
        option = name.rpartition(".")[2] if name.startswith("role.") else name
        if option not in free and name != "episodes":
            _require_same_value(stored.path, name, old.get(name), new.get(name))
    if old["episodes"] != new["episodes"]:
        raise _other_count_error(stored, asked, old["episodes"], new["episodes"])


def _other_count_error(stored: RunFolder, asked: Manifest, old: int, new: int) -> InputError:
    step = to_play_anew(stored.manifest, new // asked.trials, asked.gates, stored.path)
    if not stored.manifest.finished:
        afterwards = f"; then, {step}" if asked.training else f", or {step}"
        step = f"repeat its command unchanged, with --resume{afterwards}"
    return InputError(
        f"cannot resume {stored.path}: it began with episodes {old}, not {new}, and a count that is chosen "
        f"afterwards would void its intervals; {step}"
    )


def _require_same_evaluator(stored: RunFolder, asked: Manifest, name: str) -> None:
    old = _evaluator_options(stored.manifest, name)
    new = _evaluator_options(asked, name)
    for option in old | new:
        if option != "time_limit":
            _require_same_value(stored.path, f"evaluator.{name}.{option}", old.get(option), new.get(option))
    old_inputs = stored.manifest.evaluator_inputs.get(name, {})
    require_unchanged(stored.path, old_inputs, asked.evaluator_inputs.get(name, {}))


def _evaluator_options(manifest: Manifest, name: str) -> dict[str, Any]:
    return next((evaluator.options for evaluator in manifest.evaluators if evaluator.name == name), {})


def _require_same_value(path: Path, name: str, old: Any, new: Any) -> None:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and "file" in old and old["file"] == new.get("file"):
        raise _changed_error(path, f"the file {old['file']}")  # A run holds the text of its rules.
    raise InputError(
        f"cannot resume {path}: it began with {name} {old!r:.200}, not {new!r:.200}; "
        "repeat its command unchanged, with --resume, or choose another --out"
    )


def _settings(manifest: Manifest) -> dict[str, Any]:
    """Return all that a resume must repeat, under the names by which a refusal calls each."""
    training = manifest.training
    shields = manifest.env.shields
    names = [shield.name for shield in shields]
    shield_options: dict[str, Any] = {}
    for position, shield in enumerate(shields):
        label = shield.name if names.count(shield.name) == 1 else f"{shield.name}[{position}]"
        shield_options |= {f"shield.{label}.{name}": value for name, value in shield.options.items()}
    return {
        "kind of run": manifest.kind,
        "environment": manifest.env.id,
        "agent": manifest.agent.name,
        "cost limit": manifest.cost_limit,
        "limits": manifest.other_limits,
        "keep": training and training.keep,
        "seed": manifest.seed,
        "shields": names,
        **shield_options,
        **{f"env.{name}": value for name, value in manifest.env.options.items() if name not in BOUND_SETTINGS},
        **manifest.agent.options,
        "steps": training and training.steps,
        "held_out_episodes": training and training.held_out_episodes,
        "episodes": manifest.usual_episodes * manifest.trials if manifest.usual_episodes else manifest.episodes,
        "trials": manifest.trials,
        "role": manifest.audited_role,
        "evaluators": [evaluator.name for evaluator in manifest.evaluators],
        "columns": manifest.facts.get("columns"),
    }
