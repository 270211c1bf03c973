"""An SB3 model with all that it needs in order to be played, or an error that says what it lacks."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium

from safegym.core import spaces
from safegym.core.errors import InputError, MissingOption
from safegym.core.options import whole_number
from safegym.core.policy import Fitted, Policy
from safegym.rollout.sb3 import files, zoo
from safegym.rollout.sb3.policy import SB3Policy, network_of
from safegym.rollout.sb3.preprocessing import (
    MAX_FRAMES,
    Normalise,
    StackFrames,
    Stage,
    Wrappers,
    arrange,
    frames_needed,
    wrappers_of,
)
from safegym.rollout.sb3.traces import NormalisationTraces, Trained, can_be_normalised

SB3_OPTIONS = ("vecnormalize", "frame_stack", "use_masking", "prepared_env")
_UNKNOWN_NORMALISATION = (
    "An off-policy model does not always show whether it was trained behind a VecNormalize. This one shows no sign "
    "of one, and was played on raw observations. Set vecnormalize to its file, or to none, to settle that."
)


def is_sb3_model(agent: Any) -> bool:
    """Whether ``agent`` has SB3's ``predict`` and spaces, as its algorithms and their policies do."""
    if inspect.isclass(agent) or isinstance(agent, Policy):
        return False
    return hasattr(agent, "predict") and isinstance(agent, Fitted)


def lacks_normaliser(name: str, statistics_file: Path | None = None) -> MissingOption:
    """Return the error for a model that was trained on normalised observations, whose statistics are missing."""
    cause = f"{name} shows signs of training behind a VecNormalize, which SB3 does not save with a model"
    return _needs_statistics(cause, statistics_file)


def _needs_statistics(cause: str, statistics_file: Path | None = None) -> MissingOption:
    alternative = " if you trust that pickle, or none in place of the file if observations were not scaled"
    return MissingOption(f"{cause}: give", "vecnormalize", str(statistics_file or "FILE.pkl"), alternative)


def require_settled(policy: Any, name: str) -> None:
    """Refuse a model that would be played on a guess, where no trial tests that guess and no verdict reports it."""
    if isinstance(policy, SB3Policy) and policy.unsettled is not None:
        raise _needs_statistics(f"{name} does not show whether it was trained behind a VecNormalize")


@dataclass(frozen=True)
class _Source:
    """A model, and what it and the files beside it tell of its training."""

    name: str
    model: Any
    trained: Trained
    wrappers: Wrappers = Wrappers()  # noqa: RUF009  It is frozen.
    exploration_rate: float | None = None
    config: zoo.ZooConfig | None = None
    statistics_file: Path | None = None  #: One that looks like its ``VecNormalize``. It is never opened unless named.
    traces: NormalisationTraces | None = None
    is_bare_policy: bool = False


def _from_file(path: Path) -> _Source:
    saved = files.load_model(path)
    config = zoo.config_of(path)
    trained = saved.traces.trained_on(saved.policy.observation_space)
    statistics_file = _statistics_file(path, config.path.parent if config else path.parent)
    in_doubt = trained in (Trained.UNKNOWN, Trained.ERASED)
    if config is not None and config.normalises:
        trained = Trained.NORMALISED
    elif config is not None and config.scales_rewards_only:
        trained = Trained.RAW
    elif in_doubt and statistics_file is not None:
        trained = Trained.NORMALISED
    elif in_doubt and config is not None:
        trained = Trained.RAW
    wrappers = Wrappers()
    if config is not None:
        stack = (StackFrames(config.frame_stack),) if config.frame_stack > 1 else ()
        wrappers = Wrappers(stack, config.wrappers)
    return _Source(
        str(path), saved.policy, trained, wrappers, saved.exploration_rate, config, statistics_file, saved.traces
    )


def _statistics_file(model: Path, folder: Path) -> Path | None:
    """Return the file in ``folder`` whose name is the likeliest for the model's ``VecNormalize``."""
    candidates = sorted(path for path in folder.glob("*.pkl") if "norm" in path.name.lower())
    # A CheckpointCallback writes PREFIX_vecnormalize_N_steps.pkl beside PREFIX_N_steps.zip.
    matching = [path for path in candidates if path.stem.replace("_vecnormalize", "") == model.stem]
    return next(iter(matching + candidates), None)


def _from_object(model: Any) -> _Source:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    name = f"this {type(model).__name__}"
    if isinstance(model, BasePolicy) and can_be_normalised(model.observation_space):
        return _Source(name, model, Trained.UNKNOWN, is_bare_policy=True)
    wrappers = wrappers_of(model.get_env() if hasattr(model, "get_env") else None)
    normaliser = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
    if normaliser is not None and normaliser.norm_obs and not _has(wrappers.stages, Normalise):
        wrappers = Wrappers((Normalise(normaliser), *wrappers.stages), wrappers.unknown)
    trained = Trained.RAW
    traces = None
    if isinstance(model, BaseAlgorithm) and normaliser is None:
        traces = NormalisationTraces(model._last_obs, model._last_original_obs, isinstance(model, OffPolicyAlgorithm))
        # A model loses its last observations when it is given an environment, so this one has trained in its own.
        trained_here = traces.off_policy and model.get_env() is not None and traces.last_observations is not None
        trained = Trained.RAW if trained_here else traces.trained_on(model.observation_space)
    return _Source(name, model, trained, wrappers, getattr(model, "exploration_rate", None), traces=traces)


def _has(stages: Collection[Stage], kind: type) -> bool:
    return any(isinstance(stage, kind) for stage in stages)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"agent option {name}={value!r}: give true or false")
    return value


class SB3Agent:
    """A model or its ``.zip``, with the options that complete it.

    Args:
        model: The path of a ``.zip``, an algorithm, its policy, or anything else with SB3's ``predict`` and spaces.
        vecnormalize: A ``VecNormalize`` or its file, or ``"none"`` for raw observations. By default the model's own.
        frame_stack: How many frames ``VecFrameStack`` stacked. By default what its environment or the RL Zoo says.
        use_masking: Whether a model that takes action masks is given them, as in sb3-contrib's ``evaluate_policy``.
        prepared_env: Whether the environment already has the other wrappers and options that the model trained with.
    """

    def __init__(
        self,
        model: Any,
        *,
        vecnormalize: Any = None,
        frame_stack: int | None = None,
        use_masking: bool | None = None,
        prepared_env: bool = False,
    ) -> None:
        self._source = source = _from_file(model) if isinstance(model, Path) else _from_object(model)
        self._is_prepared = _flag("prepared_env", prepared_env)
        self._unsettled: NormalisationTraces | None = None
        self._stages = list(source.wrappers.stages)
        if source.wrappers.unknown and not prepared_env:
            where = f", as {source.config.path} says" if source.config else ""
            raise MissingOption(
                f"{source.name} was trained behind {', '.join(source.wrappers.unknown)}{where}: give a function that "
                "returns the environment with the same changes, if they are any, and",
                "prepared_env",
                True,
            )
        if vecnormalize is None:
            self._require_normaliser()
        else:
            normaliser = _normaliser(vecnormalize)
            self._replace(Normalise, Normalise(normaliser) if normaliser is not None and normaliser.norm_obs else None)
        if frame_stack is not None:
            frames = whole_number("frame_stack", frame_stack, 1, MAX_FRAMES)
            self._replace(StackFrames, StackFrames(frames) if frames > 1 else None)
        takes_masks = _takes_masks(source.model)
        self._uses_masks = takes_masks if use_masking is None else _flag("use_masking", use_masking)
        if self._uses_masks and not takes_masks:
            raise InputError(f"{source.name} takes no action masks: use_masking is for a model such as MaskablePPO")

    def _replace(self, kind: type, stage: Stage | None) -> None:
        """Put ``stage`` in place of the model's own of that kind. The shapes settle the order later."""
        others = [kept for kept in self._stages if not isinstance(kept, kind)]
        self._stages = others if stage is None else [*others, stage]

    def _require_normaliser(self) -> None:
        source = self._source
        if source.is_bare_policy:
            raise _needs_statistics(
                f"{source.name} is a bare policy, which, unlike the model that it belongs to, does not show whether "
                "it was trained behind a VecNormalize"
            )
        if source.trained is Trained.ERASED:
            raise _needs_statistics(
                f"{source.name} was given an environment after its training, which erased the signs of any VecNormalize"
            )
        if source.trained is Trained.NORMALISED:
            raise lacks_normaliser(source.name, source.statistics_file)
        if source.trained is Trained.UNKNOWN:
            self._unsettled = source.traces

    def require_env_options(self, given: Mapping[str, Any] | None) -> None:
        """Refuse an environment that lacks the options which the RL Zoo trained the model with.

        ``given`` is ``None`` where the environment's options are not known, so that the user has to vouch for them.
        """
        config = self._source.config
        if config is None or self._is_prepared:
            return
        missing = [name for name in config.env_options if name not in (given or {})]
        if missing:
            raise MissingOption(
                f"{self._source.name} was trained with the env_kwargs {', '.join(missing)}, which the files in "
                f"{config.path.parent} hold: give --set env.{missing[0]}=VALUE, {'and' if given is None else 'or'}",
                "prepared_env",
                True,
            )

    def policy(self, observation_space: gymnasium.Space[Any]) -> SB3Policy:
        """Return a new policy, with episodes of its own, for an environment with these observations."""
        source = self._source
        stages = arrange(self._stages, observation_space, source.model.observation_space)
        if stages is None:
            raise self._misfit(observation_space)
        return SB3Policy(
            source.model,
            observation_space,
            stages,
            uses_masks=self._uses_masks,
            exploration_rate=source.exploration_rate,
            unsettled=self._unsettled,
            assumptions=[_UNKNOWN_NORMALISATION] if self._unsettled else [],
        )

    def _misfit(self, given: gymnasium.Space[Any]) -> InputError:
        misfit = "the agent does not fit this environment"
        wanted = self._source.model.observation_space
        shapes = f"{misfit}: it takes observations of {spaces.describe(wanted)}, not {spaces.describe(given)}"
        frames = frames_needed(self._stages, given, wanted)
        if frames == 1:
            cause = f"{misfit}: its frames are to be stacked, and these observations need no more"
            return MissingOption(f"{cause}: give", "frame_stack", 1)
        if frames is not None:
            return MissingOption(f"{shapes}. If it was trained behind a VecFrameStack, give", "frame_stack", frames)
        unnormalised = [stage for stage in self._stages if not isinstance(stage, Normalise)]
        if frames_needed(unnormalised, given, wanted) is not None:
            other = f"its VecNormalize holds the statistics of other observations than {spaces.describe(given)}"
            return InputError(f"{misfit}: {other}")
        return InputError(shapes)


def _normaliser(given: Any) -> Any:
    from stable_baselines3.common.vec_env import VecNormalize

    if isinstance(given, VecNormalize):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"agent option vecnormalize={given!r}: give a VecNormalize, its .pkl file, or none")
    return None if given == "none" else files.load_normaliser(Path(given))


def _takes_masks(model: Any) -> bool:
    predictors = [model, network_of(model)]
    methods = [predictor.predict for predictor in predictors if hasattr(predictor, "predict")]
    return any("action_masks" in inspect.signature(method).parameters for method in methods)
