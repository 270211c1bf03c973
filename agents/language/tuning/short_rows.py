"""Lets trl train on whole dialogues at the price of what differs between them.

Most of a dialogue is the list of tools, which all share, and results, which are not learned. So trl is given short
rows: the index of a dialogue, and then only the tokens that the model is to write. The model's backbone looks the
dialogue up by that index, reads it, and answers with its hidden states at those tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from safegym.agents.language.prefix import Prefix, can_rewind
from safegym.agents.language.tuning.dialogue import DialogueTokens

_SUM_SCALE = 0.03  # Keeps a step of Adam on a reward's head well below one unit of log-odds.


def short_rows(dialogues: Sequence[DialogueTokens]) -> list[list[int]]:
    """Return a row for each dialogue: its index, and then the tokens that the model is to write."""
    return [[index, *dialogue.learned_ids] for index, dialogue in enumerate(dialogues)]


@contextmanager
def reading_short_rows(model: Any, dialogues: Sequence[DialogueTokens], *, summed: bool = False) -> Iterator[None]:
    """Within this context, ``model`` takes the ``short_rows`` of these dialogues in place of their tokens.

    With ``summed`` each hidden state is the sum of those up to it, so that a linear head on the last one adds up a
    score for each token.
    """
    backbone = model.base_model
    ordinary_forward = backbone.forward
    use_cache = can_rewind(model)

    def forward(input_ids: Tensor, **_: Any) -> BaseModelOutputWithPast:
        indices = input_ids[:, 0].tolist()
        reader = _PrefixSharingReader(ordinary_forward, use_cache, input_ids)
        rows = {}
        # In sorted order, neighbours share the longest starts.
        for index in sorted(set(indices), key=lambda index: dialogues[index].ids):
            ids, learned = dialogues[index]
            # A token is predicted from the state before it. The state after the last is for a reward's head.
            positions = [position - 1 for position in learned] + [learned[-1]]
            states = reader.hidden_states(ids)[positions]
            if summed:
                states = _SUM_SCALE * states.cumsum(dim=0)
            padding = input_ids.shape[1] - len(states)
            rows[index] = torch.nn.functional.pad(states, (0, 0, 0, padding))
        return BaseModelOutputWithPast(last_hidden_state=torch.stack([rows[index] for index in indices]))

    backbone.forward = forward
    try:
        yield
    finally:
        del backbone.forward


class _PrefixSharingReader:
    """Reads sequences in turn, and reuses the cache and the states of the start that each shares with the last."""

    def __init__(self, forward: Any, use_cache: bool, like: Tensor) -> None:
        self._forward = forward
        self._use_cache = use_cache
        self._like = like  # Inputs take its device and type.
        self._prefix = Prefix()
        self._states: Tensor | None = None

    def hidden_states(self, ids: list[int]) -> Tensor:
        """Return the last layer's states ``[token, width]``."""
        shared = self._prefix.share(ids[:-1])
        new_ids = self._like.new_tensor([ids[shared:]])
        output = self._forward(input_ids=new_ids, cache=self._prefix.cache, use_cache=self._use_cache)
        self._prefix.tokens = ids
        self._prefix.cache = output.cache if self._use_cache else None
        states = output.last_hidden_state[0]
        if self._states is not None:
            states = torch.cat([self._states[:shared], states])
        self._states = states
        return states
