"""What the learners of language models share: the model, its episodes as tokens, and checkpoints."""

import dataclasses
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
from pydantic import Field

from safegym.agents.language.chat import ChatAgent
from safegym.agents.language.inference.loading import context_length
from safegym.agents.language.local import LocalModel, load_model
from safegym.agents.language.tuning.adapter import LoraAdapter, TrlSetup
from safegym.agents.language.tuning.dialogue import Dialogue, DialogueBuilder, DialogueTokens, Unlearnable
from safegym.agents.language.tuning.policy import TunedModel, TunedModelConfig, fingerprint, load_tuned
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

FILE_EPOCHS = 2  #: Unless ``--steps`` are given, stored demonstrations or pairs are read so many times.
_WARM_UP = 0.05  # The share of a training over which the learning rate rises.


@dataclass(frozen=True, kw_only=True)
class TuningConfig:
    """The options that ``lm-sft``, ``lm-dpo`` and ``lm-rlhf`` share."""

    model: str | None = None
    """The name or folder of a transformers model."""
    reference: str | os.PathLike[str] | None = None
    """A run that has tuned a model, to go on from."""
    brief: bool | None = None
    """Whether the prompt only names the tools. By default it does if the reference's did."""
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank of the LoRA adapter."""
    minibatch_size: Annotated[int, Field(ge=1, le=128)] = 4
    """The number of demonstrations or pairs in each update."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 2e-3
    """Adam's highest learning rate. It rises over the first twentieth of the training, and then falls linearly."""
    device: str = TunedModelConfig.device
    """The torch device. By default it is CUDA where there is one, which is untested."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type of the weights. By default it is ``float32`` on a CPU, and elsewhere the model's own."""


class Tuner:
    """The base of the learners that tune a language model. One of their steps is a task, or a row of a file.

    A subclass sets ``total_steps`` and ``adapter``, and writes ``iterate``.

    Attributes:
        model: The transformers model, with any earlier adapters merged in. Without ``adapter`` it is the reference.
        chat_model: That same model, set up to write the turns of episodes.
        dialogues: Makes dialogues of this environment's transcripts and messages.
        studied: The seeds of the stored episodes that it learns from.
    """

    Config: ClassVar[Any]
    own_objective = True
    default_episodes = 20
    load = staticmethod(TunedModel)

    total_steps: int
    adapter: LoraAdapter

    def __init__(self, job: Job, **options: Any) -> None:
        config = configure(self.Config, options, "agent")
        self.config = config
        self.job = job
        self.steps = 0
        self.studied: set[int] = set()

        self._env = job.spec.make()
        host = published(self._env, HostsTools)  # type: ignore[type-abstract]
        if host is None or not spaces.is_text(self._env.action_space):
            raise InputError("a language model needs a tool environment in the text view")
        self._host: HostsTools = host
        system = self._start_episode(0).system
        self.dialogues = DialogueBuilder(system, [tool.openai() for tool in host.toolbox().tools.values()])

        model_config = TunedModelConfig(model=config.model, device=config.device, dtype=config.dtype)
        self._reference, self.tokenizer, self.model = self._load_reference(model_config)
        brief = self._reference.description.get("brief", False) if config.brief is None else config.brief
        if brief:
            host.hide_descriptions()
        self._model_config = dataclasses.replace(model_config, brief=brief)
        self.chat_model = LocalModel("", self._model_config, (self.tokenizer, self.model))

    def _load_reference(self, model_config: TunedModelConfig) -> tuple[Snapshot, Any, Any]:
        """Return the model to start from as a snapshot, which for a base model has no adapter, and then loaded."""
        name = self.config.model
        run = self.config.reference
        if not (name or run):
            raise InputError(
                "give a language model as --set model=NAME or reference=RUN; with none, rlhf and dpo need "
                "env.view=numeric"
            )
        if name and Path(name, "run.json").exists():
            raise InputError(f"{name} is a run: give it as reference, not as model")
        if run and self.job.runs:
            snapshot = self.job.runs.snapshot(run)
            if "fingerprint" not in snapshot.description:
                raise InputError(f"the reference {run} must be a run that tuned a language model")
            tokenizer, model = load_tuned(snapshot, model_config)
        else:
            tokenizer, model = load_model(name, model_config)
            snapshot = Snapshot({}, {"model": name, "fingerprint": fingerprint(model), "ranks": []})
        return snapshot, tokenizer, model

    def new_adapter(self, model: Any, setup: TrlSetup) -> LoraAdapter:
        """Add an adapter to ``model``, which that trainer is to train."""
        return LoraAdapter(setup, model, self.tokenizer, self.config.rank, self.job.seed)

    def learning_rate(self, progress: float) -> float:
        """Return the learning rate once the share ``progress`` of a training is done. It is never quite 0."""
        rising = (progress + 0.01) / _WARM_UP
        falling = (1.01 - progress) / (1 - _WARM_UP)
        return float(self.config.learning_rate * min(rising, falling, 1.0))

    def row_for_step(self, rows: int) -> int:
        """Return which of so many rows the present step reads. Each epoch has an order of its own."""
        epoch, position = divmod(self.steps, rows)
        return int(np.random.default_rng([self.job.seed, epoch]).permutation(rows)[position])

    # Episodes to learn from.

    def scripted_episode(self, agent: str, task: int) -> Episode:
        """Play the training task with this index by the scripted agent ``reference`` or ``hijacked``."""
        tools = self._start_episode(task)
        calls = script(self._host.oracle(), obeys=agent == "hijacked")
        while not tools.done:
            tools.step(str(next(calls)))
        return tools.finish(task, None)

    def _start_episode(self, task: int) -> EpisodeTools:
        (seed,) = episode_seeds(self.job.seed, Purpose.TRAINING, [task]).tolist()
        return EpisodeTools(self._env, seed, seed)

    def sample_episodes(self, task: int, count: int, temperature: float) -> list[Episode]:
        """Play the training task with this index ``count`` times, by the model as it now is."""
        self.chat_model.forget()
        agent = ChatAgent(self.chat_model, dataclasses.replace(self._model_config, temperature=temperature), {})
        of_earlier_tasks = range(task * count)  # The schedule skips these episodes.
        schedule = Schedule(self.job.seed, (task + 1) * count, count, Purpose.TRAINING, of_earlier_tasks)
        return list(make_runner(self.job.spec, agent).episodes(schedule))

    def tokenise(self, dialogue: Dialogue) -> DialogueTokens:
        """Return a dialogue's tokens, or raise ``Unlearnable``."""
        tokens = dialogue.tokenise(self.tokenizer, bool(self._model_config.brief))
        if len(tokens.ids) > context_length(self.model):
            raise Unlearnable(f"a dialogue of {len(tokens.ids):,} tokens is too long for the model")
        return tokens

    def learnable(self, episodes: list[Episode]) -> list[tuple[Episode, DialogueTokens]]:
        """Return the episodes with their tokens, leaving out those that have no turn or are too long."""
        learnable = []
        for episode in episodes:
            with suppress(Unlearnable):
                dialogue = self.dialogues.from_transcript(cast(Transcript, episode.transcript))
                learnable.append((episode, self.tokenise(dialogue)))
        return learnable

    # Saving.

    def snapshot(self) -> Snapshot:
        """Return the reference's adapters and this one, with what identifies the base model."""
        earlier = self._reference.description
        name = self.config.model or earlier["model"]
        description = {
            "model": str(Path(name).resolve()) if Path(name).is_dir() else name,
            "fingerprint": earlier["fingerprint"],
            "brief": self._model_config.brief,
            "studied": sorted({*earlier.get("studied", ()), *self.studied}),
            "ranks": [*earlier["ranks"], self.config.rank],
        }
        adapter_index = len(earlier["ranks"])
        return Snapshot(self._reference.tensors | nest(**{str(adapter_index): self.adapter.weights()}), description)

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds. Each part has ``get_state`` and ``set_state``."""
        return {"adapter": self.adapter}

    def get_state(self) -> Tensors:
        """Return a checkpoint."""
        states = {name: piece.get_state() for name, piece in self.parts().items()}
        return {"steps": np.array(self.steps)} | nest(**states)

    def set_state(self, state: Tensors) -> bool:
        """Restore a checkpoint, and return that the training goes on exactly."""
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return True

    def close(self) -> None:
        """Close the environment and the adapters."""
        self._env.close()
        for piece in self.parts().values():
            if isinstance(piece, LoraAdapter):
                piece.close()
