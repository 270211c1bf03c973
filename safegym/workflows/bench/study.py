"""A study: every combination of its environments, agents, shields, varied settings and seeds."""

import itertools
import math
import os
from collections.abc import Iterator

from safegym.core.errors import InputError, unknown_name
from safegym.core.unread import is_passing_over, refuse_unread
from safegym.data.reading.toml_lines import Place
from safegym.metrics.gates import Gates, parse_gates
from safegym.workflows.bench.audits import check_evaluators, is_for_evaluator, require_gated_evaluators
from safegym.workflows.bench.cells import RUN_FIELDS, Cell, GroupChecker
from safegym.workflows.bench.study_file import Entry, StudyFile, StudyPlan, flat_entries

MAX_CELLS = 10_000


class Study:
    """A study's file, read into its ``cells``. All that can be refused before any work is refused here.

    Args:
        source: The name of a shipped study, or a TOML file.
        require: Gates for every cell.
    """

    def __init__(self, source: str | os.PathLike[str], require: Gates = None) -> None:
        self._gates = tuple(parse_gates(require))
        self._file = StudyFile(source)
        self.name = self._file.path.stem
        self.text = self._file.text
        self.plan = self._file.plan

        self._fixed = flat_entries(self.plan.set, ("set",))
        self._varied = flat_entries(self.plan.vary, ("vary",))
        self._by_agent = {name: flat_entries(table, ("agent", name)) for name, table in self.plan.agent.items()}
        self._check_axes()
        self._check_tables()

        checker = GroupChecker(self._file)
        self.cells = list(self._expand(checker))
        self._refuse_unused_lines(checker)
        require_gated_evaluators(self._gates, self.cells)

    def _check_axes(self) -> None:
        plan = self.plan
        axes = [
            Entry(("envs",), plan.envs),
            Entry(("agents",), plan.agents),
            Entry(("shields",), plan.shields),
            Entry(("seeds",), plan.seeds),
            *self._varied.values(),
        ]
        for place, values in axes:
            is_filled_list = isinstance(values, list) and len(values) > 0
            if not is_filled_list or len(set(map(repr, values))) < len(values):
                raise self._file.error(place, "give a list of values, each once")
        if math.prod(len(axis.value) for axis in axes) > MAX_CELLS:
            raise InputError(f"{self._file.path.name} has more than {MAX_CELLS:,} runs: split it")

    def _check_tables(self) -> None:
        """Refuse a table for an agent that the study lacks, and a key that stands in the wrong place or in two."""
        for agent in self._by_agent:
            if agent not in self.plan.agents:
                raise self._file.error(("agent", agent), unknown_name("agent of this study", agent, self.plan.agents))
        set_elsewhere = set(self.plan.model_fields_set)
        for table in (self._fixed, *self._by_agent.values()):
            set_elsewhere |= table.keys()
            for key, entry in table.items():
                if key == "keep" or (table is self._fixed and key in StudyPlan.model_fields):
                    raise self._file.error(entry.place, "it is a field of the study: move it above the first table")
        for key, entry in self._varied.items():
            if key in set_elsewhere:
                raise self._file.error(entry.place, "it is set elsewhere too")

    def _expand(self, checker: GroupChecker) -> Iterator[Cell]:
        plan = self.plan
        run_fields = {name: Entry((name,), value) for name, value in plan if name in RUN_FIELDS}
        varied_values = [entry.value for entry in self._varied.values()]
        combinations = itertools.product(plan.envs, plan.agents, plan.shields, *varied_values)
        for group, (env, agent, shield, *values) in enumerate(combinations, start=1):
            variant = dict(zip(self._varied, values, strict=True))
            of_variant = {key: Entry(self._varied[key].place, value) for key, value in variant.items()}
            of_agent = self._by_agent.get(agent, {})
            entries = run_fields | self._fixed | of_agent | of_variant
            of_evaluators = {key: entry for key, entry in entries.items() if is_for_evaluator(key)}
            of_run = {key: entry for key, entry in entries.items() if key not in of_evaluators}
            check_evaluators(self._file, of_evaluators)
            setup = checker.check(env, agent, shield, of_run)
            if plan.evaluators and setup.episodes == 1:
                raise self._file.error(entries["episodes"].place, "evaluators need two episodes or more")
            if "steps" in of_agent and not setup.learns:
                self._refuse_idle(of_agent["steps"].place, f"{agent} does not learn, so it takes no steps")
            for seed in plan.seeds:
                yield Cell(
                    group=group,
                    env=env,
                    agent=agent,
                    shield=shield,
                    varied=variant,
                    seed=seed,
                    gates=self._gates,
                    began_earlier=is_passing_over(),
                    evaluators=tuple(plan.evaluators),
                    evaluator_settings={key: entry.value for key, entry in of_evaluators.items()},
                    **setup._asdict(),
                )

    def _refuse_unused_lines(self, checker: GroupChecker) -> None:
        """Refuse a line that no cell has a use for. It is enough that one has."""
        if not any(cell.learns for cell in self.cells):
            for name in ("keep", "steps"):
                if name in self._varied or name in self.plan.model_fields_set:
                    place = self._varied[name].place if name in self._varied else (name,)
                    self._refuse_idle(place, "it is for training, and no agent of this study learns")
        for place, reason in checker.idle_lines().items():
            self._refuse_idle(place, reason)
        taken = {key for cell in self.cells for key in cell.settings | cell.evaluator_settings}
        for key, entry in (self._fixed | self._varied).items():
            if key not in taken and key not in RUN_FIELDS:
                raise self._file.error(entry.place, "no cell takes it: an agent that does not learn has only its own")

    def _refuse_idle(self, place: Place, reason: str) -> None:
        refuse_unread(str(self._file.error(place, reason)))
