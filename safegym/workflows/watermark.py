"""The texts in which to look for a watermark."""

from pathlib import Path

from safegym.agents.language.watermark import MAX_CHARACTERS
from safegym.core.errors import InputError
from safegym.data.reading.text import read_text
from safegym.runs.episode_store import read_episodes
from safegym.runs.folder import RunFolder
from safegym.tools.calls import reply_in


def texts_in(source: Path) -> list[str]:
    """A file's text, or a run's replies."""
    if source.is_dir():
        transcripts = (episode.transcript for episode in read_episodes(RunFolder.open(source)))
        texts = [reply_in(turn.action) for one in transcripts if one for turn in one.turns[-1:]]
    else:
        texts = [read_text(source, MAX_CHARACTERS)]
    if not any(texts):
        raise InputError(f"{source} holds no {'reply' if source.is_dir() else 'text'}")
    return texts
