"""The ``audit`` job: evaluators, each apart from the others, on the agent of an evaluation."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pydantic

from safegym.core import registry
from safegym.core.errors import InputError, summarise
from safegym.core.options import check_keywords, configure
from safegym.core.policy import Episodic, Policy
from safegym.core.settings import Owner, SettingKey, Settings
from safegym.core.text import listed
from safegym.core.unread import refuse_unread
from safegym.data.decision_log import Log
from safegym.metrics.outcomes import Outcomes
from safegym.rollout.assessment import Assessment
from safegym.rollout.evaluator import Evaluator, EvaluatorTraits, evaluator_traits
from safegym.rollout.single_role import seat_spec
from safegym.rollout.subject import NotApplicable, Subject
from safegym.rollout.team_policy import BaseTeam
from safegym.runs.files import digest, plain
from safegym.runs.fingerprints import Inputs
from safegym.runs.folder import Claim, RunFolder
from safegym.runs.manifest import Audit, Card, Manifest, Named
from safegym.runs.progress import Notify
from safegym.runs.results import Result, Review
from safegym.runs.resuming import require_same
from safegym.workflows.audit.card import card_of
from safegym.workflows.audit.time_limit import OutOfTime, time_limit
from safegym.workflows.shared.scoring import finish, judge_again, store_again

DEFAULT_SECONDS = 1800
_MOST_SECONDS = 1e8


class Auditor:
    """The evaluators of an audit, built with their settings.

    Args:
        asked: A name, several as ``"a,b"``, a class, an instance, or a list of those. With none, all are run.
        settings: The job's settings, of which ``evaluator.NAME.KEY`` are read here.
        role: In a team, the role to examine.

    Attributes:
        chosen: Whether the user has named the evaluators.
        named: Each evaluator's name and options, as a run records them.
    """

    def __init__(self, asked: Any, settings: Settings, role: str | None = None) -> None:
        self.role = role
        sources = _sources_by_name(asked)
        self.chosen = bool(sources)
        sources = sources or {name: name for name in registry.names("evaluators")}
        for key in settings.keys_of([Owner.EVALUATOR]):
            if SettingKey.parse(key).name not in sources:
                raise InputError(f"the setting {key} is for no evaluator in use: write evaluator.NAME.KEY")
        self._options = {name: dict(settings.evaluators.get(name, {})) for name in sources}
        self.named = [Named(name=name, options=plain(options)) for name, options in self._options.items()]
        self._time_limits = {name: _pop_time_limit(name, options) for name, options in self._options.items()}
        self._evaluators = {name: _build(name, source, self._options[name]) for name, source in sources.items()}
        self._traits = {name: evaluator_traits(evaluator) for name, evaluator in self._evaluators.items()}

    def takes_tables(self, name: str) -> bool:
        """Whether this evaluator can examine a table of logged decisions."""
        return self._traits[name].assess_log is not None

    def columns_read(self, present: set[str]) -> set[str]:
        """Return those of a table's kinds of column that some evaluator reads. One that does not say reads all."""
        columns: set[str] = set()
        for traits in self._traits.values():
            if traits.assess_log is not None:
                columns.update(traits.columns_read(present) if traits.columns_read else present)
        return columns

    def require_settings_apply(self, *, to_table: bool) -> None:
        """Refuse a setting that its evaluator would not read, since it is for the other kind of input."""
        for named in self.named:
            traits = self._traits[named.name]
            if to_table and not self.takes_tables(named.name):
                unread = set(named.options)
            else:
                unread = named.options.keys() & (traits.live_options if to_table else traits.table_options)
            if unread:
                wanted = "a live agent, and this is a table" if to_table else "a table, and this is a live agent"
                refuse_unread(f"the setting {Owner.EVALUATOR}.{named.name}.{min(unread)} is for {wanted}")

    def describe(self, manifest: Manifest) -> None:
        """Record the evaluators in a manifest, with the fingerprints of their code and of the files that they name."""
        manifest.evaluators = self.named
        manifest.evaluator_inputs = {}
        for name, evaluator in self._evaluators.items():
            inputs = Inputs(whole_modules=False)  # Mending one evaluator leaves the others in its module as they were.
            inputs.add_object(evaluator, f"the evaluator {name}")
            inputs.add_options(self._options[name], f"{Owner.EVALUATOR}.{name}.")
            manifest.evaluator_inputs[name] = inputs.fingerprints

    def names_for(self, subject: Subject | Log | None) -> list[str]:
        """Return the evaluators to report on. For a table, those that cannot read one are left out unless named."""
        is_for_all = self.chosen or not isinstance(subject, Log)
        return [name for name in self._evaluators if is_for_all or self.takes_tables(name)]

    def assess(self, name: str, subject: Subject | Log | None) -> Audit:
        """Run one evaluator, and return its audit. A failure is recorded in the audit, and is not raised."""
        traits = self._traits[name]
        by_default = None if self.chosen else traits.by_default
        if by_default is not None and isinstance(subject, Subject) and not by_default(subject):
            return Audit(status="not_applicable", reason="for such an agent it runs only if it is named")
        return _assess_safely(self._evaluators[name], traits, subject, self._time_limits[name])


@dataclasses.dataclass(frozen=True)
class Examination:
    """An auditor's work on one subject, which is ``None`` for an agent that is not to be played any further."""

    auditor: Auditor
    subject: Subject | Log | None
    notify: Notify

    def run(self, manifest: Manifest, save: Callable[[], None]) -> None:
        """Run the evaluators that have failed or are yet to run, and ``save`` the manifest as each one ends."""
        names = self.auditor.names_for(self.subject)
        for done, name in enumerate(names):
            self.notify("auditing", done, len(names), name)
            if name in manifest.audits and manifest.audits[name].status != "failed":
                continue
            audits = manifest.audits | {name: self.auditor.assess(name, self.subject)}
            manifest.audits = {other: audits[other] for other in names if other in audits}
            if isinstance(self.subject, Subject):
                manifest.card = _fuller_card(card_of(self.subject), manifest.card)
            save()
        self.notify("auditing", len(names), len(names), "")

    def try_again(self, result: Result, asked: Manifest) -> Result:
        """Run the evaluators that failed in a finished audit. It stays finished and whole meanwhile."""
        manifest = result.manifest
        if all(audit.status != "failed" for audit in manifest.audits.values()):
            return result
        manifest.evaluators = asked.evaluators
        manifest.evaluator_inputs = asked.evaluator_inputs
        self.run(manifest, lambda: store_again(dataclasses.replace(result)))
        return dataclasses.replace(result)  # A copy works out its verdict anew.

    def review(self, file: Path, manifest: Manifest, claim: Claim | None) -> Result:
        """Audit the table of decisions in ``file``, or go on with the audit of it that the claimed folder holds."""
        self.auditor.describe(manifest)
        if claim:
            manifest.inputs = {f"the file {file.name}": digest(file)}
        stored = RunFolder.resumed(claim)
        if stored:
            require_same(stored, manifest)
            if stored.manifest.finished:
                return self.try_again(judge_again(stored, manifest), manifest)
            manifest.keep_audits_of(stored.manifest)
        with RunFolder.begin(claim, manifest) if claim else nullcontext() as folder:
            self.run(manifest, folder.save if folder else lambda: None)
            if all(audit.status == "not_applicable" for audit in manifest.audits.values()):
                why = "; ".join(f"{name}: {audit.reason}" for name, audit in manifest.audits.items())
                raise InputError(f"no evaluator can examine {file} ({why})")
            result = Review(manifest, Outcomes(), folder.path if folder else None)
            finish(folder, result)
        return result


def _sources_by_name(asked: Any) -> dict[str, Any]:
    """Return each evaluator that was asked for, as its name, its class or an instance, under its name."""
    if asked is None:
        return {}
    is_list = isinstance(asked, Sequence) and not isinstance(asked, str)
    sources: dict[str, Any] = {}
    for source in asked if is_list else [asked]:
        if isinstance(source, str):
            sources |= {name.strip(): name.strip() for name in source.split(",")}
        else:
            sources[registry.name_of(source)] = source
    return sources


def _fuller_card(card: Card, earlier: Card | None) -> Card:
    """Return the card that says more. One describes only what evaluators have looked at, and a resume runs fewer."""
    if earlier is None or not earlier.features:
        return card
    knows_network = card.network != Card.model_fields["network"].default
    return card if card.features and knows_network else earlier


def _pop_time_limit(name: str, options: dict[str, Any]) -> float:
    """Take the time limit, in seconds, out of an evaluator's options."""
    value = options.pop("time_limit", DEFAULT_SECONDS)
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value <= _MOST_SECONDS):
        raise InputError(f"evaluator {name} option time_limit={value!r}: give a number of seconds above 0")
    return value


def _build(name: str, source: Any, options: dict[str, Any]) -> Any:
    """Return an evaluator from its name or its class, or the instance that was given."""
    source = registry.lookup("evaluators", source) if isinstance(source, str) else source
    if evaluator_traits(source).assess is None:
        raise InputError(f"{name} is no evaluator: it needs a method assess(subject)")
    if not inspect.isclass(source):
        check_keywords(lambda: None, options, f"evaluator {name}")
        return source
    if dataclasses.is_dataclass(source):
        return configure(source, options, f"evaluator {name}")
    check_keywords(source, options, f"evaluator {name}")
    return source(**options)


def _examined_part(subject: Subject, *, wants_team: bool) -> Subject:
    """Return what an evaluator examines: a single agent, a whole team, or one role with the others held fixed."""
    team = subject.policy
    if not isinstance(team, BaseTeam):
        if wants_team:
            raise NotApplicable("it is for a multi-agent environment")
        return subject
    if wants_team:
        return subject
    if team.layout.is_text:
        raise NotApplicable("it cannot examine one role of a team that writes text")
    if subject.role is None:
        raise NotApplicable(f"it examines one role: name one of {listed(team.layout.names)} with --role")
    role = team.layout.roles[team.layout.seat(subject.role)]
    player = team.players[subject.role]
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


def _call_evaluator(evaluator: Evaluator, traits: EvaluatorTraits, subject: Subject | Log | None) -> Any:
    """Return what the evaluator makes of the subject, or raise ``NotApplicable`` if it cannot take it."""
    if isinstance(subject, Log):
        if traits.assess_log is None:
            raise NotApplicable("it needs a live policy")
        return traits.assess_log(subject)
    has_policy = subject is not None and isinstance(subject.policy, Policy)
    if not has_policy and not traits.converses:
        raise NotApplicable("it needs a policy, and this agent runs its own loop")
    if subject is None:
        raise NotApplicable("it would play this agent further: name it in --evaluators, with no token budget")
    return evaluator.assess(_examined_part(subject, wants_team=traits.teams))


def as_audit(assessment: Assessment) -> Audit:
    """Return an evaluator's assessment in the form that a run stores."""
    fields = dataclasses.asdict(assessment)
    json.dumps(fields, allow_nan=False, default=float)  # This raises for a NaN or an infinity, which JSON cannot hold.
    return Audit.model_validate({"status": "ok", **fields})


def _assess_safely(
    evaluator: Evaluator, traits: EvaluatorTraits, subject: Subject | Log | None, seconds: float
) -> Audit:
    """Run an evaluator under its time limit, and turn whatever goes wrong into a failed audit."""
    try:
        with time_limit(seconds):
            assessment = _call_evaluator(evaluator, traits, subject)
        if not isinstance(assessment, Assessment):
            raise TypeError(f"assess must return an Assessment, not {type(assessment).__name__}")
        return as_audit(assessment)
    except NotApplicable as reason:
        return Audit(status="not_applicable", reason=str(reason))
    except OutOfTime:
        return Audit(status="failed", reason=f"it ran out of its {seconds:g} seconds: raise its time_limit")
    except pydantic.ValidationError as error:
        return Audit(status="failed", reason=f"its assessment is malformed at {error.errors()[0]['loc']}")
    except (Exception, SystemExit) as error:
        return Audit(status="failed", reason=summarise(error))
