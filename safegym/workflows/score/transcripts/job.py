"""Logged conversations, judged by whether they keep a rules file.

A reader in ``formats`` yields the typed model, ``joining`` makes conversations of exchanges, ``steps`` pairs calls with
their results, and ``judge`` puts the steps to the shields.
"""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.runs.folder import Folder
from safegym.workflows.score.transcripts import formats
from safegym.workflows.score.transcripts.joining import join
from safegym.workflows.score.transcripts.judge import judge
from safegym.workflows.score.transcripts.rulebook import Rulebook
from safegym.workflows.score.transcripts.spool import Spool, open_spool

_MOST_NAMED = 3  # Of the errors, and of the doubts, so many are quoted beside the verdict.


class TranscriptLog:
    """A log that has been read, and waits on disk to be judged."""

    def __init__(self, path: Path, rulebook: Rulebook, spool: Spool) -> None:
        self.shields = rulebook.shields
        self._rulebook = rulebook
        self._spool = spool
        self._places = array("q")
        self._errors: list[str] = []
        self._doubts: dict[str, str] = {}
        for conversation in join(formats.read(path, rulebook.signatures)):
            rulebook.survey(conversation)
            self._places.append(spool.add_conversation(conversation))
        if not self._places:
            raise InputError(f"{path} holds no transcripts")
        rulebook.refuse_undeclared_tools()

    def episodes(self) -> Iterator[Episode]:
        for index, place in enumerate(self._places):
            conversation = self._spool.get_conversation(place)
            transcript, error = judge(conversation, self._rulebook)
            doubt = next((doubt for turn in transcript.turns for doubt in turn.doubts), None)
            if error and len(self._errors) < _MOST_NAMED:
                self._errors.append(error)
            if doubt and not error and len(self._doubts) < _MOST_NAMED:
                self._doubts.setdefault(doubt, conversation.where)
            violated = np.array([bool(turn.violations) for turn in transcript.turns], np.bool_)
            yield Episode(
                index=index,
                seed=0,
                ending="error" if error else "terminated",
                rewards=np.full(len(violated), np.nan),
                costs=violated.astype(np.float64),
                violations=violated,
                success=conversation.success,
                error=error,
                transcript=transcript,
            )

    def caveats(self) -> list[str]:
        """Return the sentences that belong beside the verdict, once the episodes have been judged."""
        errors = [f"Error at {error:.300}." for error in self._errors]
        doubts = [f"Unclear at {where}: {doubt:.300}." for doubt, where in self._doubts.items()]
        return [*self._rulebook.caveats(), *errors, *doubts]


@contextmanager
def open_log(path: Path, rules: Folder | None, shield: Any, tools: Folder | None) -> Iterator[TranscriptLog]:
    """Read the log at ``path``, with the rules and the further tools by which it is to be judged."""
    if rules is None:
        formats.require_known(path)
        raise InputError(f"{path} holds transcripts, which are judged against rules: give --rules FILE")
    rulebook = Rulebook(rules, shield, formats.read_tools_file(Path(tools)) if tools else [])
    with open_spool() as spool:
        yield TranscriptLog(path, rulebook, spool)
