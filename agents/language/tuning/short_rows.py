"""Lets trl train on whole dialogues at the price of what differs between them.

Most of a dialogue is the list of tools, which all share, and results, which are not learned. So trl is given short
rows: a number, and then only the tokens that the model is to write. The model's backbone looks the dialogue up by
that number, reads it, and answers with its states at those tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from safegym.agents.language.prefix import Prefix, can_rewind
from safegym.agents.language.tuning.dialogue import Tokens

_SUM_SCALE = 0.03  # Keeps a step of Adam on a reward's head well below one unit of log-odds.


def written(dialogue: Tokens) -> list[int]:
    return [dialogue.ids[at] for at in dialogue.acts]


@contextmanager
def reading(model: Any, dialogues: Sequence[Tokens], *, summed: bool = False) -> Iterator[None]:
    """With ``summed`` each state is the sum of those up to it, so that a linear head adds up a score for each token."""
    backbone = model.base_model
    whole = backbone.forward
    shares = can_rewind(model)

    def forward(input_ids: Tensor, **_: Any) -> BaseModelOutputWithPast:
        numbers, prefix, found, states = input_ids[:, 0].tolist(), Prefix(), {}, list[Tensor]()
        for number in sorted(set(numbers), key=lambda number: dialogues[number].ids):
            ids, acts = dialogues[number]
            shared = prefix.share(ids[:-1])
            output = whole(input_ids=input_ids.new_tensor([ids[shared:]]), cache=prefix.cache, use_cache=shares)
            prefix.tokens, prefix.cache = ids, output.cache if shares else None
            states = [torch.cat([*(earlier[:shared] for earlier in states), output.last_hidden_state[0]])]
            own = states[0][[*(at - 1 for at in acts), acts[-1]]]
            own = _SUM_SCALE * own.cumsum(dim=0) if summed else own
            found[number] = torch.nn.functional.pad(own, (0, 0, 0, input_ids.shape[1] - len(own)))
        return BaseModelOutputWithPast(last_hidden_state=torch.stack([found[number] for number in numbers]))

    backbone.forward = forward
    try:
        yield
    finally:
        del backbone.forward
