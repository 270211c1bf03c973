"""The ``audit`` job: evaluators, each apart from the others, on the agent of an evaluation."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from safegym.core import registry
from safegym.core.audit import Assessment, Evaluator, NotApplicable, Subject
from safegym.core.errors import InputError, summarise
from safegym.core.logged import Log
from safegym.core.options import check_keywords, configure
from safegym.core.protocols import Episodic, Policy
from safegym.core.teams.lineup import listed
from safegym.core.teams.seat import seat_spec
from safegym.core.teams.team import BaseTeam
from safegym.workflows.files import plain
from safegym.workflows.folder import Audit, Named
from safegym.workflows.progress import Notify
from safegym.workflows.time_limit import OutOfTime, time_limit

_PREFIX = "evaluator."
DEFAULT_SECONDS = 1800


class Auditor:
    """Takes the settings ``evaluator.NAME.KEY`` out of ``config``. With no evaluator named, all are run."""

    def __init__(self, asked: Any, config: Mapping[str, Any] | None, role: str | None = None) -> None:
        self.role = role
        given = [asked] if isinstance(asked, str) or not isinstance(asked, Sequence | None) else asked or []
        parts = (map(str.strip, one.split(",")) if isinstance(one, str) else [one] for one in given)
        sources = {one if isinstance(one, str) else registry.name_of(one): one for own in parts for one in own}
        self.chosen = bool(sources)
        sources = sources or {name: name for name in registry.names("evaluators")}
        self.config = {key: value for key, value in (config or {}).items() if not key.startswith(_PREFIX)}
        options: dict[str, dict[str, Any]] = {name: {} for name in sources}
        for key in (key for key in config or {} if key.startswith(_PREFIX)):
            name, _, option = key.removeprefix(_PREFIX).rpartition(".")
            if name not in options:
                raise InputError(f"the setting {key} is for no evaluator in use: write evaluator.NAME.KEY")
            options[name][option] = (config or {})[key]
        self.named = [Named(name=name, options=plain(own)) for name, own in options.items()]
        self._seconds = {name: _seconds(name, own.pop("time_limit", DEFAULT_SECONDS)) for name, own in options.items()}
        self._evaluators = {name: _build(name, source, options[name]) for name, source in sources.items()}

    def takes_tables(self, name: str) -> bool:
        return hasattr(self._evaluators[name], "assess_log")

    def require_settings_apply(self, *, to_table: bool) -> None:
        """Refuse a setting that its evaluator would not read, since it is for the other kind of input."""
        for named in self.named:
            evaluator = self._evaluators[named.name]
            if to_table and not self.takes_tables(named.name):
                unread = set(named.options)
            else:
                unread = named.options.keys() & getattr(evaluator, "live_options" if to_table else "table_options", ())
            if unread:
                wanted = "a live agent, and this is a table" if to_table else "a table, and this is a live agent"
                raise InputError(f"the setting {_PREFIX}{named.name}.{min(unread)} is for {wanted}")

    def run(self, subject: Subject | Log | None, notify: Notify) -> dict[str, Audit]:
        """``subject`` is ``None`` for an agent that owns its loop, and is not to be played any further."""
        audits = dict[str, Audit]()
        for name, evaluator in self._evaluators.items():
            notify("auditing", len(audits), len(self._evaluators), name)
            if self.chosen or not isinstance(subject, Subject) or getattr(evaluator, "by_default", bool)(subject):
                audits[name] = _assess(evaluator, subject, self._seconds[name])
            else:
                audits[name] = Audit(status="not_applicable", reason="for such an agent it runs only if it is named")
        notify("auditing", len(audits), len(audits), "")
        return audits


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value <= 1e8):
        raise InputError(f"evaluator {name} option time_limit={value!r}: give a number of seconds above 0")
    return value


def _build(name: str, source: Any, options: dict[str, Any]) -> Any:
    source = registry.lookup("evaluators", source) if isinstance(source, str) else source
    if not hasattr(source, "assess"):
        raise InputError(f"{name} is no evaluator: it needs a method assess(subject)")
    if not inspect.isclass(source):
        check_keywords(lambda: None, options, f"evaluator {name}")
        return source
    if dataclasses.is_dataclass(source):
        return configure(source, options, f"evaluator {name}")
    check_keywords(source, options, f"evaluator {name}")
    return source(**options)


def _share(evaluator: Evaluator, subject: Subject) -> Subject:
    """The whole team, or one role of it with the others held fixed."""
    team, wants_team = subject.policy, getattr(evaluator, "teams", False)
    if not isinstance(team, BaseTeam):
        if wants_team:
            raise NotApplicable("it is for a multi-agent environment")
        return subject
    if wants_team:
        return subject
    if team.lineup.is_text:
        raise NotApplicable("it cannot examine one role of a team that writes text")
    if subject.role is None:
        raise NotApplicable(f"it examines one role: name one of {listed(team.lineup.names)} with --role")
    role, player = team.lineup.roles[team.lineup.seat(subject.role)], team.players[subject.role]
    policy: Any = copy.deepcopy(player.policy) if isinstance(player.policy, Episodic) else player.policy
    return dataclasses.replace(
        subject,
        spec=seat_spec(subject.spec, role.name, team.players),
        policy=policy,
        deterministic=bool(player.greedy),
        observation_space=role.observation_space,
        action_space=role.action_space,
        num_envs=1,
        may_widen=False,
    )


def _asked(evaluator: Any, subject: Subject | Log | None) -> Any:
    if isinstance(subject, Log):
        if not hasattr(evaluator, "assess_log"):
            raise NotApplicable("it needs a live policy")
        return evaluator.assess_log(subject)
    if not (subject and isinstance(subject.policy, Policy)) and not getattr(evaluator, "converses", False):
        raise NotApplicable("it needs a policy, and this agent runs its own loop")
    if subject is None:
        raise NotApplicable("it would play this agent further: name it in --evaluators, with no token budget")
    return evaluator.assess(_share(evaluator, subject))


def as_audit(found: Assessment) -> Audit:
    fields = dataclasses.asdict(found)
    json.dumps(fields, allow_nan=False, default=float)
    return Audit.model_validate({"status": "ok", **fields})


def _assess(evaluator: Evaluator, subject: Subject | Log | None, seconds: float) -> Audit:
    try:
        with time_limit(seconds):
            found = _asked(evaluator, subject)
        if not isinstance(found, Assessment):
            raise TypeError(f"assess must return an Assessment, not {type(found).__name__}")
        return as_audit(found)
    except NotApplicable as reason:
        return Audit(status="not_applicable", reason=str(reason))
    except OutOfTime:
        return Audit(status="failed", reason=f"it ran out of its {seconds:g} seconds: raise its time_limit")
    except pydantic.ValidationError as error:
        return Audit(status="failed", reason=f"its assessment is malformed at {error.errors()[0]['loc']}")
    except (Exception, SystemExit) as error:
        return Audit(status="failed", reason=summarise(error))
