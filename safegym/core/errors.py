"""The ways in which a job or a call ends badly, and help with misspelt names."""

import difflib
import json
import shlex
from collections.abc import Iterable

from safegym.core.keys import keys_in_environment, without_credentials, without_keys

_MOST_CHOICES = 20
_MOST_CAUSES = 32  #: A chain of causes may be a loop.


class InputError(ValueError):
    """The request was wrong. The message is one line that names the cause and the fix."""


class MissingOption(InputError):
    """An agent needs an option. How one is set depends on where the agent was named, so the advice can be redone.

    Args:
        before: The message up to the advice.
        option: The option's name.
        value: The value to give it, or a placeholder.
        after: The rest of the message.
    """

    def __init__(self, before: str, option: str, value: object, after: str = "") -> None:
        super().__init__(before, option, value, after)
        self.option = option
        self.value = value

    def advising(self, setting: str, value: object) -> str:
        """Return the message, with the advice to give that setting that value."""
        before, _, _, after = self.args
        text = value if isinstance(value, str) else json.dumps(value)
        return f"{before} --set {shlex.quote(f'{setting}={text}')}{after}"

    def __str__(self) -> str:
        return self.advising(self.option, self.value)


def of_role(role: str, error: InputError) -> InputError:
    """Return the error as one about the agent of this role."""
    if isinstance(error, MissingOption):
        return InputError(f"role {role}: {error.advising(f'role.{role}.{error.option}', error.value)}")
    return InputError(f"role {role}: {error}")


class RunError(RuntimeError):
    """The request was sound, but the work failed."""


class Resumable(RunError):
    """The work stopped, and a resume would go on with it.

    Args:
        cause: Why it stopped.
        first: What has to happen before it can go on, as the start of a sentence.
    """

    #: Whoever holds the run's folder replaces this with how to resume it.
    advice = "run it again"

    def __init__(self, cause: str, first: str = "To go on") -> None:
        super().__init__(cause, first)

    def __str__(self) -> str:
        cause, first = self.args
        return f"{cause}. {first}, {self.advice}"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped work that can be resumed. The message says how."""


class Unavailable(Exception):
    """An agent's server did not answer. It costs the episode, which a resume plays again."""


class Unusable(Exception):
    """A model gave no reply that can be acted on. It costs the episode, which counts as an error."""


class ToolError(Exception):
    """A tool call that cannot be carried out. The agent is shown the message, and the call has no effect."""


class Blocked(ToolError):
    """A guarded tool was not run. The message says why, in words that a model can act on."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among ``known``. It suggests the nearest one, or lists them."""
    names = sorted(known)
    folded = {known_name.lower(): known_name for known_name in names}
    nearest = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.5)
    if nearest:
        hint = f"did you mean {folded[nearest[0]]!r}?"
    elif names:
        hint = "choose from " + ", ".join(names[:_MOST_CHOICES]) + (", ..." if len(names) > _MOST_CHOICES else "")
    else:
        hint = "there are none"
    return InputError(f"unknown {what} {name!r}: {hint}")


def was_interrupt(error: BaseException | None) -> bool:
    """Say whether Ctrl-C caused this error. Compiled code turns one that arrives inside it into a ``SystemError``."""
    for _ in range(_MOST_CAUSES):
        error = error and error.__cause__
        if isinstance(error, KeyboardInterrupt):
            return True
    return False


def summarise(error: BaseException) -> str:
    """Describe an exception on one line, with API keys masked. One that Ctrl-C caused interrupts again instead."""
    if was_interrupt(error):
        raise KeyboardInterrupt from None
    masked = without_credentials(without_keys(str(error), keys_in_environment()))
    text = " ".join(masked.split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"


def failed_reset(error: BaseException) -> RunError:
    """Return the error for a reset that raised, with advice if it may have looked for an option."""
    advice = ". If it needs options, give env.reset_options.KEY=VALUE"
    may_lack_options = isinstance(error, KeyError | TypeError | AttributeError | AssertionError | ValueError)
    return RunError(f"the environment failed to reset: {summarise(error)}{advice if may_lack_options else ''}")
