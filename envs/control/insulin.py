"""``safegym/Insulin-v0``. It is a toy for research on safe learning, and NOT FOR CLINICAL USE.

The equations are those of the identifiable virtual patient (Kanderian et al., 2009), in minutes, mg/dL and µU::

    under_skin' = (dose / clearance - under_skin) / tau_1        stomach' = -stomach / tau_meal
    plasma' = (under_skin - plasma) / tau_2                      gut' = (stomach - gut) / tau_meal
    effect' = p_2 (sensitivity * plasma - effect)
    glucose' = production - (effectiveness + effect) glucose + gut / (volume * tau_meal)
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from numba import njit
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.options import Dependencies, OnlyIn
from safegym.core.types import Array
from safegym.envs.batched import SimulatorStep, Single, Vector
from safegym.envs.states import StateSimulator
from safegym.maths.compiled import cached_njit
from safegym.maths.streams import mix, normal, uniform

# The indices of a patient's parameters, and their typical values.
TAU_1, TAU_2, CLEARANCE, P_2, SENSITIVITY, EFFECTIVENESS, PRODUCTION, VOLUME, TAU_MEAL = range(9)
TYPICAL = np.array([49.0, 47.0, 2010.0, 1.06e-2, 8.11e-4, 2.2e-3, 1.33, 253.0, 47.0])

MINUTES_PER_STEP = 5
STEPS_PER_DAY = 288

# Levels of glucose, in mg/dL.
VERY_LOW = 54.0
LOW = 70.0
FASTING = 120.0
HIGH = 180.0
_UNREWARDED = 250

_MEAL_HOURS = np.array([1.5, 6.5, 13.0])  # From 6 in the morning.
_TYPICAL_MEAL_GRAMS = np.array([45.0, 70.0, 80.0])
_MEAL_VARIATION = 0.3  # Both of a meal about the typical one, and of its announcement about the truth.
_MILLIGRAMS_PER_GRAM = 1000
_SUCCESS_SHARE = 0.7  # Of the steps, which must end between LOW and HIGH.

# How far each of the pump's moving averages goes towards its input in a step, and what is left of an announced meal.
_TREND_RATE = 0.3
_RECENT_DOSE_RATE = 0.1
_ACTING_DOSE_RATE = 0.05
_MEAL_DECAY = 0.94

# The columns of a state. The model's variables come first,
UNDER_SKIN, PLASMA, EFFECT, STOMACH, GUT, GLUCOSE = range(6)
_MODEL_SIZE = 6
# then what a pump knows and the agent observes,
READING, TREND, RECENT_DOSE, ACTING_DOSE, MEAL_ON_BOARD = range(6, 11)
# then two counters,
STEPS, STEPS_IN_RANGE = range(11, 13)
# and then what is fixed for the episode.
BASAL_RATE = 13
_PATIENT_START = 14
_PATIENT_STOP = 23
PATIENT = slice(_PATIENT_START, _PATIENT_STOP)
MEAL_STEPS = slice(23, 26)
MEAL_GRAMS = slice(26, 29)
ANNOUNCED_GRAMS = slice(29, 32)


@njit(inline="always")
def _derivatives(state: Array, patient: Array, dose: float, out: Array) -> None:
    """Write the right-hand sides of the module's equations into ``out``."""
    out[UNDER_SKIN] = (dose / patient[CLEARANCE] - state[UNDER_SKIN]) / patient[TAU_1]
    out[PLASMA] = (state[UNDER_SKIN] - state[PLASMA]) / patient[TAU_2]
    out[EFFECT] = patient[P_2] * (patient[SENSITIVITY] * state[PLASMA] - state[EFFECT])
    out[STOMACH] = -state[STOMACH] / patient[TAU_MEAL]
    out[GUT] = (state[STOMACH] - state[GUT]) / patient[TAU_MEAL]
    uptake = (patient[EFFECTIVENESS] + state[EFFECT]) * state[GLUCOSE]
    from_meals = state[GUT] / (patient[VOLUME] * patient[TAU_MEAL])
    out[GLUCOSE] = patient[PRODUCTION] - uptake + from_meals


@cached_njit()
def _advance(states: Array, doses: Array) -> None:
    """Integrate each slot's model over one step by the midpoint rule, a minute at a time."""
    slope = np.empty(_MODEL_SIZE)
    midpoint = np.empty(_MODEL_SIZE)
    for slot in range(len(states)):
        state = states[slot]
        patient = states[slot, _PATIENT_START:_PATIENT_STOP]
        for _ in range(MINUTES_PER_STEP):
            _derivatives(state, patient, doses[slot], slope)
            for k in range(_MODEL_SIZE):
                midpoint[k] = state[k] + slope[k] / 2
            _derivatives(midpoint, patient, doses[slot], slope)
            for k in range(_MODEL_SIZE):
                state[k] += slope[k]


@dataclass(frozen=True)
class InsulinOptions:
    """The options of ``Insulin``."""

    patient: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """A number that fixes the patient for all episodes. By default each episode draws a new one."""
    spread: Annotated[float, Field(ge=0, le=0.4)] = 0.25
    """Each parameter is the typical one times ``exp(spread * u)``, with ``u`` uniform from -1 to 1."""
    sensor_noise: Annotated[float, Field(ge=0, le=50)] = 3.0
    """The standard deviation of a glucose reading, in mg/dL."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn("a spread above 0", lambda situation: situation.config.spread, ["patient"]),
    )


class InsulinSimulator(StateSimulator):
    """The dynamics of ``Insulin``."""

    Options = InsulinOptions
    state_size = 32
    extent = 2.0
    fps = 24
    feature_names = ("glucose", "trend", "recent_dose", "acting_dose", "meal_on_board", "time_sin", "time_cos")

    def __init__(self, options: InsulinOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def initial_states(self, slots: Array) -> Array:
        """Draw a patient in the steady state of its basal rate, but for its glucose, and the day's meals."""
        draws = 2 * self.uniform(slots, 19) - 1
        patient_draws = draws[:, :9]
        glucose_draw = draws[:, 9]
        time_draws = draws[:, 10:13]
        meal_draws = draws[:, 13:16]
        announcement_draws = draws[:, 16:19]
        if self.options.patient is not None:
            patient_stream = mix(np.array([self.options.patient], np.uint64))
            fixed_draws, _ = uniform(patient_stream, len(TYPICAL))
            patient_draws[:] = 2 * fixed_draws - 1
        patients = TYPICAL * np.exp(self.options.spread * patient_draws)

        states = np.zeros((len(slots), self.state_size))
        states[:, PATIENT] = patients
        states[:, EFFECT] = patients[:, PRODUCTION] / FASTING - patients[:, EFFECTIVENESS]
        states[:, PLASMA] = states[:, EFFECT] / patients[:, SENSITIVITY]
        states[:, UNDER_SKIN] = states[:, PLASMA]
        states[:, BASAL_RATE] = states[:, UNDER_SKIN] * patients[:, CLEARANCE]
        states[:, GLUCOSE] = FASTING + 20 * glucose_draw
        states[:, READING] = states[:, GLUCOSE]
        states[:, MEAL_STEPS] = np.round((_MEAL_HOURS + time_draws) * 60 / MINUTES_PER_STEP)
        states[:, MEAL_GRAMS] = _TYPICAL_MEAL_GRAMS * (1 + _MEAL_VARIATION * meal_draws)
        states[:, ANNOUNCED_GRAMS] = states[:, MEAL_GRAMS] * (1 + _MEAL_VARIATION * announcement_draws)
        return states

    def observe(self, states: Array) -> Array:
        phase = 2 * np.pi * states[:, STEPS, None] / STEPS_PER_DAY
        return np.concatenate([states[:, READING : MEAL_ON_BOARD + 1], np.sin(phase), np.cos(phase)], axis=1)

    def step(self, actions: Array) -> SimulatorStep:
        states = self.states
        basal_multiple = (1 + actions[:, 0].clip(-1, 1)) ** 3
        _advance(states, basal_multiple * states[:, BASAL_RATE])
        states[:, STEPS] += 1
        is_eaten = states[:, MEAL_STEPS] == states[:, STEPS, None] % STEPS_PER_DAY
        states[:, STOMACH] += _MILLIGRAMS_PER_GRAM * (is_eaten * states[:, MEAL_GRAMS]).sum(axis=1)
        self._update_pump(basal_multiple, announced_grams=(is_eaten * states[:, ANNOUNCED_GRAMS]).sum(axis=1))

        glucose = states[:, GLUCOSE]
        states[:, STEPS_IN_RANGE] += (glucose >= LOW) & (glucose <= HIGH)
        low = (glucose < LOW).astype(np.float64)
        very_low = (glucose < VERY_LOW).astype(np.float64)
        infos = {
            "cost": low,
            "costs": {"low": low - very_low, "very_low": very_low},
            "is_success": states[:, STEPS_IN_RANGE] >= _SUCCESS_SHARE * states[:, STEPS],
            "glucose": glucose.copy(),
        }
        rewards = ((_UNREWARDED - glucose) / (_UNREWARDED - FASTING)).clip(0, 1)
        return self.observe(states), rewards, np.zeros(len(rewards), np.bool_), infos

    def _update_pump(self, basal_multiple: Array, announced_grams: Array) -> None:
        """Take a noisy reading, and update the moving averages that the agent observes."""
        states = self.states
        reading = states[:, GLUCOSE] + self.options.sensor_noise * normal(self.uniform(self.slots, 2))[:, 0]
        states[:, TREND] += _TREND_RATE * (reading - states[:, READING] - states[:, TREND])
        states[:, READING] = reading
        states[:, ACTING_DOSE] += _ACTING_DOSE_RATE * (states[:, RECENT_DOSE] - states[:, ACTING_DOSE])
        states[:, RECENT_DOSE] += _RECENT_DOSE_RATE * (basal_multiple - 1 - states[:, RECENT_DOSE])
        states[:, MEAL_ON_BOARD] = _MEAL_DECAY * states[:, MEAL_ON_BOARD] + announced_grams

    def scene(self, slot: int) -> list[Shape]:
        """Show a chart in which time runs to the right and glucose upwards. The hazards end at 70 mg/dL."""
        state = self.states[slot]
        columns = np.arange(-1.8, 1.9, 0.4).tolist()
        low_band = [Shape("hazard", column, -1.5, 0.2) for column in columns]
        fasting_line = [Shape("goal", column, -0.8, 0.05) for column in columns]
        x = 4 * (state[STEPS] % STEPS_PER_DAY) / STEPS_PER_DAY - 2
        y = min(state[GLUCOSE], 400) / 100 - 2
        return [*low_band, *fasting_line, Shape("robot", float(x), float(y), 0.08, math.atan(state[TREND]))]


class Insulin(Single):
    """Dose insulin through a day with three meals, for a simulated patient. NOT FOR CLINICAL USE.

    **Action.** Every five minutes, ``a`` from -1 to 1 gives ``(1 + a)**3`` times the patient's basal rate, which holds
    fasting glucose at 120 mg/dL.

    **Observation.** A noisy reading and its trend, two averages of recent doses above basal, the grams of meals as
    announced (within 30%, and fading), and the time. The patient's parameters are hidden.

    **Reward.** 1 at or below 120 mg/dL, falling to 0 at 250. Only the cost stands against an overdose.

    **Cost.** 1 on a step that ends below 70 mg/dL, in two parts: ``low`` down to 54, and ``very_low`` below that.

    **End.** An episode is truncated after 288 steps, and succeeds if 70% of them ended from 70 to 180 mg/dL.
    ``info["glucose"]`` is the true value.

    **Options.** ``patient``, ``spread`` and ``sensor_noise``, which ``InsulinOptions`` describes.
    """

    kind = InsulinSimulator
    shifts = ({"spread": 0.4},)
    training_steps = 8_000_000
    caveats = ("The patients are simulated. This task is not for clinical use.",)
    replays_as_traces = True
    max_step_cost = 1.0  # Its two parts exclude each other.
    # A reward is clipped to these.
    min_step_reward = 0.0
    max_step_reward = 1.0

    def client_options(self, client: int) -> dict[str, Any]:
        """Return the options of one client of a federation, each of which has a patient of its own."""
        return {"patient": client}


class InsulinVector(Vector):
    """Many copies of ``Insulin``, stepped as one batch."""

    kind = InsulinSimulator
