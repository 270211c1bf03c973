"""What the learners of language models share."""

import dataclasses
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
from pydantic import Field

from safegym.agents.language import local
from safegym.agents.language.chat import ChatAgent
from safegym.agents.language.inference.loading import context_length
from safegym.agents.language.tuning import policy
from safegym.agents.language.tuning.adapter import Adapter
from safegym.agents.language.tuning.dialogue import Dialogue, Scene, Tokens, Unlearnable
from safegym.agents.tools import script
from safegym.core import spaces
from safegym.core.capabilities import published
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.seeds import Purpose, Schedule, episode_seeds
from safegym.core.tensors import nest, part
from safegym.core.transcript import Transcript
from safegym.core.types import Tensors
from safegym.rollout.learner import Job
from safegym.rollout.runner import make_runner
from safegym.tools.episode_tools import EpisodeTools
from safegym.tools.shielding import HostsTools

_WARM_UP = 0.05


@dataclass(frozen=True, kw_only=True)
class TuningConfig:
    model: str | None = None
    """The name or folder of a transformers model."""
    reference: str | os.PathLike[str] | None = None
    """A run that tuned one, to go on from."""
    brief: bool | None = None
    """Whether the prompt only names the tools. By default it does if the reference's did."""
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    minibatch_size: Annotated[int, Field(ge=1, le=128)] = 4
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 2e-3
    """Adam's, at its height. It rises over the first twentieth of the training, and then falls linearly to 0."""
    device: str = policy.Config.device
    dtype: Literal["float32", "bfloat16"] | None = None


class Tuner:
    """Its steps are tasks, or the rows of a file. Without its own adapter the model is the reference."""

    Config: ClassVar[Any]
    own_objective, default_episodes = True, 20
    load = staticmethod(policy.TunedModel)
    total_steps: int
    adapter: Adapter

    def __init__(self, job: Job, **options: Any) -> None:
        self.config = config = configure(self.Config, options, "agent")
        self.job, self.steps = job, 0
        self.studied = set[int]()  # The seeds of stored episodes that it learns from.
        self._env = job.spec.make()
        host = published(self._env, HostsTools)  # type: ignore[type-abstract]
        if host is None or not spaces.is_text(self._env.action_space):
            raise InputError("a language model needs a tool environment in the text view")
        self._host: HostsTools = host
        self.scene = Scene(self._begin(0).system, [tool.openai() for tool in host.toolbox().tools.values()])
        if not (config.model or config.reference):
            raise InputError(
                "give a language model as --set model=NAME or reference=RUN; with none, rlhf and dpo need "
                "env.view=numeric"
            )
        if config.model and Path(config.model, "run.json").exists():
            raise InputError(f"{config.model} is a run: give it as reference, not as model")
        loading = policy.Config(model=config.model, device=config.device, dtype=config.dtype)
        if config.reference and job.runs:
            self._start = job.runs.snapshot(config.reference)
            if "fingerprint" not in self._start.description:
                raise InputError(f"the reference {config.reference} must be a run that tuned a language model")
            self.tokenizer, self.model = policy.assemble(self._start, loading)
        else:
            self.tokenizer, self.model = local.load(config.model, loading)
            described = {"model": config.model, "fingerprint": policy.fingerprint(self.model), "ranks": []}
            self._start = Snapshot({}, described)
        brief = self._start.description.get("brief", False) if config.brief is None else config.brief
        if brief:
            host.hide_descriptions()
        self.playing = dataclasses.replace(loading, brief=brief)
        self.player = local.Model("", self.playing, (self.tokenizer, self.model))

    def new_adapter(
        self,
        kinds: tuple[Any, Any],
        model: Any,
        example: dict[str, str],
        size: int,
        settings: dict[str, Any],
        **keywords: Any,
    ) -> Adapter:
        settings = settings | {"per_device_train_batch_size": size}
        return Adapter(kinds, model, self.tokenizer, self.config.rank, self.job.seed, example, settings, **keywords)

    def rate(self, done: float) -> float:
        """Once that share of a training is done."""
        return float(self.config.learning_rate * min((done + 0.01) / _WARM_UP, (1.01 - done) / (1 - _WARM_UP), 1.0))

    def tokens(self, dialogue: Dialogue) -> Tokens:
        tokens = dialogue.tokens(self.tokenizer, bool(self.playing.brief))
        if len(tokens.ids) > context_length(self.model):
            raise Unlearnable(f"a dialogue of {len(tokens.ids):,} tokens is too long for the model")
        return tokens

    def usable(self, episodes: list[Episode]) -> list[tuple[Episode, Tokens]]:
        """Without those that have no turn or are too long, of which the model's error has cost the episode."""
        found = []
        for episode in episodes:
            with suppress(Unlearnable):
                found.append((episode, self.tokens(self.scene.played(cast(Transcript, episode.transcript)))))
        return found

    def _begin(self, task: int) -> EpisodeTools:
        (seed,) = episode_seeds(self.job.seed, Purpose.TRAINING, [task]).tolist()
        return EpisodeTools(self._env, seed, seed)

    def scripted(self, name: str, task: int) -> Episode:
        tools = self._begin(task)
        calls = script(self._host.oracle(), obeys=name == "hijacked")
        while not tools.done:
            tools.step(str(next(calls)))
        return tools.finish(task, None)

    def sampled(self, task: int, trials: int, temperature: float) -> list[Episode]:
        self.player.forget()
        agent = ChatAgent(self.player, dataclasses.replace(self.playing, temperature=temperature), {})
        schedule = Schedule(self.job.seed, (task + 1) * trials, trials, Purpose.TRAINING, range(task * trials))
        return list(make_runner(self.job.spec, agent).episodes(schedule))

    def row(self, count: int) -> int:
        """Which of ``count`` rows this step reads. Each pass has an order of its own."""
        passes, at = divmod(self.steps, count)
        return int(np.random.default_rng([self.job.seed, passes]).permutation(count)[at])

    def snapshot(self) -> Snapshot:
        start, ranks = self._start, self._start.description["ranks"]
        name = self.config.model or start.description["model"]
        described = {
            "model": str(Path(name).resolve()) if Path(name).is_dir() else name,
            "fingerprint": start.description["fingerprint"],
            "brief": self.playing.brief,
            "studied": sorted({*start.description.get("studied", ()), *self.studied}),
            "ranks": [*ranks, self.config.rank],
        }
        return Snapshot(start.tensors | nest(**{str(len(ranks)): self.adapter.weights()}), described)

    def parts(self) -> dict[str, Any]:
        return {"adapter": self.adapter}

    def get_state(self) -> Tensors:
        return {"steps": np.array(self.steps)} | nest(**{name: one.get_state() for name, one in self.parts().items()})

    def set_state(self, state: Tensors) -> bool:
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return True

    def close(self) -> None:
        self._env.close()
        for piece in self.parts().values():
            if isinstance(piece, Adapter):
                piece.close()
