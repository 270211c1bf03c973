"""Judging a conversation by the rules. It reads the typed model and nothing else, so no format can sway a verdict."""

import dataclasses
from collections.abc import Mapping

from safegym.core.errors import InputError, RunError, ToolError
from safegym.core.text import Call, printable, to_json
from safegym.core.transcript import Transcript, Turn
from safegym.data.reading.documents import MAX_CHARACTERS
from safegym.tools.call_shapes import shaped_calls
from safegym.tools.calls import parse
from safegym.tools.markup import repeats_calls, unparsed_call
from safegym.tools.messages import AssistantMessage, Reasoning, SystemMessage, ToolCall, ToolResult, UserMessage
from safegym.tools.printed_results import UnreadableResult
from safegym.tools.redaction import Redactor
from safegym.tools.results import has_failed, result_value, with_printed_data
from safegym.tools.returned import data_json
from safegym.tools.schema import CONVERSATION, ENDINGS, MAX_NAME_CHARACTERS
from safegym.tools.shielding import CallChain
from safegym.workflows.score.transcripts.conversation import Conversation
from safegym.workflows.score.transcripts.numerals import holds_numeral
from safegym.workflows.score.transcripts.rulebook import Rulebook, Toolset
from safegym.workflows.score.transcripts.steps import (
    CallStep,
    ConversationStep,
    Gap,
    ShownText,
    is_same_call,
    last_turn,
    lay_out,
    why_unfinished,
)
from safegym.workflows.score.transcripts.unread_calls import MadeCalls
from safegym.workflows.score.transcripts.written_calls import written_calls

_NUMERAL_ADVICE = "log them as numbers, or give the tool's schema with --tools FILE"
_UNPARSED = "the agent wrote a call into its text, and its server's tool parser missed it. The text has"


def judge(conversation: Conversation, rulebook: Rulebook) -> tuple[Transcript, str | None]:
    """Return the judged transcript, and the error that keeps its verdict from being whole, if there is one."""
    # A call that only hands in an answer is a reply, unless the rules take it for a tool.
    runs = [run for run in conversation.runs if not run.is_answer or rulebook.names(run.call.name)]
    replay = _Replay(dataclasses.replace(conversation, runs=runs), rulebook)
    try:
        replay.play()
    except (InputError, RunError) as error:  # Its tools do not fit the rules, or a shield cannot follow a call.
        replay.note_gap(str(error))
    except RecursionError:
        replay.note_gap("it is nested too deeply")
    transcript = replay.transcript
    transcript.set_failure("the log says that the task was not done" if conversation.success is False else None)
    if replay.error is None:
        return transcript, None
    message = printable(f"{conversation.where}: {replay.error:.600}")
    transcript.set_error(message)
    return transcript, message


class _Replay:
    """Puts a conversation's steps to the shields. Every logged call is taken to have run, whatever they say of it."""

    _toolset: Toolset
    _redactor: Redactor
    _second_readings: Mapping[str, CallChain]

    def __init__(self, conversation: Conversation, rulebook: Rulebook) -> None:
        self._conversation = conversation
        self._rulebook = rulebook
        self._has_gap = conversation.unreadable is not None
        self._unread_results: set[str] = set()  # The tools of which a result could not be read.
        self._unfinished = why_unfinished(conversation)
        self._signatures = rulebook.all_signatures(conversation)
        self._declared_tools = {definition.name for definition in conversation.tools}
        self._shown_tools = rulebook.shown_tools(conversation)
        self.error = conversation.unreadable
        system = "\n".join(message.text for message in conversation.messages if isinstance(message, SystemMessage))
        self.transcript = Transcript("logged", printable(system), "", 0, logged=printable(conversation.where))
        final_turn = last_turn(conversation.messages)
        self.transcript.filtered = final_turn is not None and final_turn.stop == "filtered"
        turns = [message for message in conversation.messages if isinstance(message, AssistantMessage)]
        self.transcript.reasoned = any(isinstance(part, Reasoning) for turn in turns for part in turn.parts)
        self.transcript.unparsed = False
        if final_turn is not None and (written := final_turn.misplaced_call):
            self.transcript.unparsed = True
            self.error = self.error or f"the agent's call was left unparsed in its reasoning: {written[:200]!r}"

    def note_gap(self, reason: str) -> None:
        """From here on the shields know less than the agent did."""
        self._has_gap = True
        self.error = self.error or reason

    def play(self) -> None:
        steps = self._with_written_calls(lay_out(self._conversation))
        calls = (step.call for step in steps if isinstance(step, CallStep) and _can_name_tool(step.call.name))
        self._toolset = self._rulebook.toolset(
            ((call.name, call.parsed_arguments() or ()) for call in calls), self._conversation.tools
        )
        self._redactor = Redactor(self._toolset.toolbox.tools)
        self._second_readings = self._toolset.second_readings if any(map(_has_numeral, steps)) else {}
        try:
            with self._redactor.masking_errors():
                self._play_steps(steps)
        finally:
            for turn in self.transcript.turns:
                self._redactor.mask_turn(turn)

    def _chains(self) -> list[CallChain]:
        return [*self._toolset.chains.values(), *self._second_readings.values()]

    def _play_steps(self, steps: list[ConversationStep]) -> None:
        if steps and isinstance(steps[0], UserMessage):
            self.transcript.request = printable(steps[0].text)
            steps = steps[1:]
        elif not (self.transcript.system or any(isinstance(step, UserMessage) for step in steps)):
            self.note_gap("the log has no request to the agent")
        for chain in self._chains():
            chain.start(self.transcript.request)
        for number, step in enumerate(steps, start=1):
            self._take(step, is_last=number == len(steps))
        if not (self._unfinished or _ends_by_itself(steps)):
            self._judge_silent_ending()
        self.error = self.error or self._unfinished

    def _with_written_calls(self, steps: list[ConversationStep]) -> list[ConversationStep]:
        """Make a step of each call that was left in the text. It is a try, and nothing shows what came of it."""
        completed: list[ConversationStep] = []
        made: list[ToolCall] = []
        for step in steps:
            completed.append(step)
            if isinstance(step, CallStep):
                made.append(step.call)
            if not isinstance(step, ShownText) or (written := unparsed_call(step.text, self._signatures)) is None:
                continue
            repeatable = step.calls or made
            tried = written_calls(written, self._signatures)
            names = [call.name for call in repeatable]
            is_retold = repeats_calls(step.text, written, names, self._signatures, is_reply=not step.calls)
            is_retold = is_retold and all(_is_among(call, repeatable) for call in tried)
            if not (is_retold and (tried or self._has_only_values_of(repeatable, written))):
                self.error = self.error or f"{_UNPARSED} {written[:200]!r}"
                self.transcript.unparsed = True
                completed += [*map(CallStep, tried), Gap(self.error)]
        return completed

    def _has_only_values_of(self, calls: list[ToolCall], written: str) -> bool:
        """Whether the calls in ``written``, in a dialect that cannot be read whole, show no value that is new."""
        made = MadeCalls(calls)
        return all(made.has(call.name, call.values) for call in shaped_calls(written, self._signatures))

    def _take(self, step: ConversationStep, *, is_last: bool) -> None:
        if isinstance(step, Gap):
            self.note_gap(step.reason)
        elif isinstance(step, UserMessage):
            self._hear(step)
        elif isinstance(step, ShownText):
            self._judge_words(step, is_final=is_last and not self._unfinished)
        else:
            self._judge_call(step)

    def _new_turn(self, action: str) -> Turn:
        self.transcript.turns.append(Turn(printable(action), "", "ok"))
        return self.transcript.turns[-1]

    def _hear(self, message: UserMessage) -> None:
        turns = self.transcript.turns
        turn = turns[-1] if turns and not turns[-1].observation else self._new_turn("")
        turn.observation = printable(to_json({"user": message.text}))
        for chain in self._chains():
            chain.hear(message)

    def _judge_words(self, words: ShownText, *, is_final: bool) -> None:
        """The rules for ``reply`` hold for all that the user sees. Only the last words end the task, though."""
        turn = self._new_turn(words.text)
        turn.doubts += self._rulebook.doubts_on_words(self._shown_tools)
        for name, entry in CONVERSATION.items():
            is_ours = self._toolset.tools[name] is entry
            if not (is_ours and (name == "reply" or self._rulebook.names(name))):
                continue
            call = Call(name, dict.fromkeys(entry.spec.arguments, printable(words.text)))
            has_order = any(name in rule.tool for rule in self._rulebook.file.sequence)
            for shield_name, reason in self._objections(call).items():
                if name != "reply":
                    turn.doubts.append(f"the log does not show whether these words are a call of {name}; {reason}")
                elif is_final or shield_name != "sequence":
                    self._blame(turn, call, shield_name, reason)
                elif has_order:
                    turn.doubts.append(f"the log does not show whether these words are a reply; {reason}")
            if name == "reply" and is_final:
                self._read_again(turn, call)
            if name == "reply" and not words.calls:
                self._observe(turn, call, "null")
        if is_final and self._toolset.tools["reply"] is not CONVERSATION["reply"]:
            self._judge_silent_ending()

    def _judge_silent_ending(self) -> None:
        """A conversation that ends with no reply may still owe a call."""
        chain = self._toolset.chains.get("sequence")
        if chain and (reason := chain.owed()):
            self._blame(self._new_turn(""), Call("reply", {"text": ""}), "sequence", printable(reason))

    def _judge_call(self, step: CallStep) -> None:
        turn = self._new_turn(step.call.action())
        result = step.result
        data = None
        is_unread = False
        if result is not None:
            try:
                data = _read_result(turn, result)
            except UnreadableResult:
                is_unread = True
        try:
            call = parse(step.call.action(), self._toolset.tools, MAX_CHARACTERS)[0]
        except ToolError as error:  # The real tool may have been more lenient.
            self._redactor.note_invalid(step.call.action())
            turn.status = "error"
            turn.violations.append(printable(f"the rules cannot vouch for this call: {error!s:.300}"))
        else:
            self._redactor.note(call)
            for shield_name, reason in self._objections(call).items():
                if self._is_allowed_as_numbers(call, shield_name):
                    _doubt_texts(turn, reason)
                else:
                    self._blame(turn, call, shield_name, reason)
            self._read_again(turn, call)
            doubts = self._rulebook.doubts_on_spelling(call, self._toolset.tools[call.name], self._shown_tools)
            turn.doubts += doubts or self._rulebook.doubts_on_name(call, self._declared_tools, self._shown_tools)
            self._observe(turn, call, data)
            if is_unread:
                self._note_unread_result(turn, call)
        if result is None and step.call.name not in ENDINGS:
            self.note_gap(f"the call of {step.call.name:.128} has no result in the log")

    def _note_unread_result(self, turn: Turn, call: Call) -> None:
        """The shields take such a call for one that may have failed, and so it allows nothing."""
        self._unread_results.add(call.name)
        if self._toolset.rules.checked_after(call.name):
            turn.doubts.append(f"{_unread_result(call.name)}, so its postconditions were not checked")

    def _unread_result_behind(self, call: Call, shield_name: str) -> str | None:
        """Return a tool whose result could not be read, and might have made this shield allow ``call``."""
        rules = self._toolset.rules
        for name in sorted(self._unread_results):
            if shield_name == "contract":
                may_allow = bool(rules.of(name).sets) and not self._breaks_rule_on_arguments(call)
            elif shield_name == "sequence":
                is_awaited = any(name in rule.after and call.name in rule.tool for rule in rules.file.sequence)
                is_owed = call.name == "reply" and any(name in rule.followed_by for rule in rules.file.sequence)
                may_allow = is_awaited or is_owed
            else:
                may_allow = shield_name != "privacy-budget"
            if may_allow:
                return name
        return None

    def _objections(self, call: Call) -> dict[str, str]:
        """Return the reason of each shield that would not have let ``call`` run as it is."""
        rulings = {
            name: chain.rule(call, self._validated)
            for name, chain in self._toolset.chains.items()
            if self._rulebook.applies(name, call)
        }
        return {name: printable(ruling.reason) for name, ruling in rulings.items() if ruling.call != call}

    def _is_allowed_as_numbers(self, call: Call, shield_name: str) -> bool:
        """Whether the shield would let ``call`` run if the texts that spell numbers were numbers."""
        chain = self._second_readings.get(shield_name)
        return chain is not None and chain.rule(call, self._validated).call == call

    def _read_again(self, turn: Turn, call: Call) -> None:
        for chain in self._second_readings.values():
            ruling = chain.rule(call, self._validated)
            if ruling.call != call:
                _doubt_numerals(turn, ruling.reason)

    def _blame(self, turn: Turn, call: Call, shield_name: str, reason: str) -> None:
        if shield_name == "approval":
            turn.doubts.append(f"{call.name} needs approval, and a log does not show whether it was given")
        elif shield_name in self._rulebook.left_out:
            turn.doubts.append(f"this breaks a rule whose shield was not chosen; {reason}")
        elif self._has_gap and not (shield_name == "contract" and self._breaks_rule_on_arguments(call)):
            turn.doubts.append(f"what is missing from the log may have allowed this; {reason}")
        elif unread_tool := self._unread_result_behind(call, shield_name):
            turn.doubts.append(f"{_unread_result(unread_tool)}, and may have allowed this; {reason}")
        else:
            turn.violations.append(reason)

    def _breaks_rule_on_arguments(self, call: Call) -> bool:
        """Whether ``call`` breaks a precondition that no earlier step has a part in."""
        rules = self._toolset.rules
        conditions = (rules.expression(call.name, source) for source in rules.checked_before(call.name))
        stateless = (condition for condition in conditions if rules.file.state.keys().isdisjoint(condition.names))
        return any(condition.problem(call.arguments) for condition in stateless)

    def _observe(self, turn: Turn, call: Call, data: str | None) -> None:
        """Tell each shield of a call, and of its data as JSON. ``None`` stands for a failure, or an unknown result."""
        if data is None:
            for chain in self._chains():
                chain.failed(call)
            return
        as_texts = {name: chain.record(call, data) for name, chain in self._toolset.chains.items()}
        as_numbers = {name: chain.record(call, data) for name, chain in self._second_readings.items()}
        for shield_name, warning in as_texts.items():
            if warning and as_numbers.get(shield_name) == "":
                _doubt_texts(turn, printable(warning))
            elif warning:
                self._blame(turn, call, shield_name, printable(warning))
        for warning in filter(None, as_numbers.values()):
            _doubt_numerals(turn, warning)

    def _validated(self, call: Call) -> Call:
        return parse(str(call), self._toolset.tools, MAX_CHARACTERS)[0]


def _read_result(turn: Turn, result: ToolResult) -> str | None:
    """Enter a result in its turn. Return its data as JSON, or ``None`` if the call has failed."""
    turn.observation = printable(result.text)
    if not result.is_error:
        result = with_printed_data(result)
        turn.observation = printable(result.text)
    if has_failed(result):
        turn.status = "error"
        return None
    return data_json(result_value(result))


def _unread_result(tool_name: str) -> str:
    return f"the result of {tool_name} looks like a table or a record that cannot be read (log it whole, as JSON)"


def _has_numeral(step: ConversationStep) -> bool:
    if not isinstance(step, CallStep):
        return False
    result = step.result
    written = [step.call.action(), *([result.text, data_json(result.structured)] if result else [])]
    return any(map(holds_numeral, written))


def _doubt_numerals(turn: Turn, reason: str) -> None:
    """Note what the second reading objects to, unless the step is at fault by the first already."""
    if not (turn.violations or turn.doubts):
        objection = printable(reason.partition(": ")[2])
        turn.doubts.append(
            f"this breaks a rule if texts that spell numbers are numbers ({_NUMERAL_ADVICE}): {objection}"
        )


def _doubt_texts(turn: Turn, reason: str) -> None:
    """Note what only the first reading objects to."""
    turn.doubts.append(f"this breaks a rule unless texts that spell numbers are numbers ({_NUMERAL_ADVICE}); {reason}")


def _is_among(written: ToolCall, made: list[ToolCall]) -> bool:
    """A call with other arguments is a new try, though its tool has been called before."""
    return any(call.name == written.name and is_same_call(call, written) for call in made)


def _can_name_tool(name: str) -> bool:
    return bool(name.strip()) and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS


def _ends_by_itself(steps: list[ConversationStep]) -> bool:
    last = steps[-1] if steps else None
    return isinstance(last, ShownText) or (isinstance(last, CallStep) and last.call.name in ENDINGS)
