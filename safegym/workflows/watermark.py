"""The texts in which to look for a watermark."""

from pathlib import Path

from safegym.agents.language.watermark import MAX_CHARACTERS
from safegym.core.errors import InputError
from safegym.data.reading.text import read_text
from safegym.runs.episode_store import read_episodes
from safegym.runs.folder import RunFolder
from safegym.tools.calls import reply_in


def texts_in(source: Path) -> list[str]:
    """Return the text of a file or, for a run's folder, the reply with which each episode ended."""
    if source.is_dir():
        texts = []
        for episode in read_episodes(RunFolder.open(source)):
            if episode.transcript and episode.transcript.turns:
                texts.append(reply_in(episode.transcript.turns[-1].action))
    else:
        texts = [read_text(source, MAX_CHARACTERS)]
    if not any(texts):
        raise InputError(f"{source} holds no {'reply' if source.is_dir() else 'text'}")
    return texts
