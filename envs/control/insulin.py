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
from safegym.envs.batched import Single, Vector
from safegym.envs.states import StateSimulator
from safegym.maths.compiled import cached_njit
from safegym.maths.streams import mix, normal, uniform

#: tau_1, tau_2, clearance, p_2, sensitivity, effectiveness, production, volume, tau_meal
TYPICAL = np.array([49.0, 47.0, 2010.0, 1.06e-2, 8.11e-4, 2.2e-3, 1.33, 253.0, 47.0])
MINUTES, DAY = 5, 288
LOW, VERY_LOW, HIGH, FASTING = 70.0, 54.0, 180.0, 120.0
_MEAL_HOURS, _MEAL_GRAMS = np.array([1.5, 6.5, 13.0]), np.array([45.0, 70.0, 80.0])  # From 6 in the morning.
# A state: the model's six, what a pump knows, the count of steps, and what is fixed for the episode.
SKIN, PLASMA, EFFECT, STOMACH, GUT, GLUCOSE, READING, TREND, DOSED, ACTING, TOLD, STEPS, IN_RANGE, BASAL = range(14)
PATIENT, MEAL_STEPS, MEAL_GRAMS, TOLD_GRAMS = slice(14, 23), slice(23, 26), slice(26, 29), slice(29, 32)


@njit(inline="always")
def _slope(y: Array, p: Array, dose: float, out: Array) -> None:
    out[SKIN], out[PLASMA] = (dose / p[2] - y[SKIN]) / p[0], (y[SKIN] - y[PLASMA]) / p[1]
    out[EFFECT] = p[3] * (p[4] * y[PLASMA] - y[EFFECT])
    out[STOMACH], out[GUT] = -y[STOMACH] / p[8], (y[STOMACH] - y[GUT]) / p[8]
    out[GLUCOSE] = p[6] - (p[5] + y[EFFECT]) * y[GLUCOSE] + y[GUT] / (p[7] * p[8])


@cached_njit()
def _advance(states: Array, doses: Array) -> None:
    """By the midpoint rule, a minute at a time."""
    slope, middle = np.empty(6), np.empty(6)
    for slot in range(len(states)):
        y, p = states[slot], states[slot, 14:23]
        for _ in range(MINUTES):
            _slope(y, p, doses[slot], slope)
            for k in range(6):
                middle[k] = y[k] + slope[k] / 2
            _slope(middle, p, doses[slot], slope)
            for k in range(6):
                y[k] += slope[k]


@dataclass(frozen=True)
class InsulinOptions:
    patient: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """The same one in every episode. By default each has a new one."""
    spread: Annotated[float, Field(ge=0, le=0.4)] = 0.25
    """Each parameter is the typical one times ``exp(spread * u)``, with ``u`` uniform from -1 to 1."""
    sensor_noise: Annotated[float, Field(ge=0, le=50)] = 3.0

    dependencies: ClassVar[Dependencies] = (
        OnlyIn("a spread above 0", lambda situation: situation.config.spread, ["patient"]),
    )


class InsulinSimulator(StateSimulator):
    Options, width, extent, fps = InsulinOptions, 32, 2.0, 24
    feature_names = ("glucose", "trend", "recent_dose", "acting_dose", "meal_on_board", "time_sin", "time_cos")

    def __init__(self, options: InsulinOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def draw(self, slots: Array) -> Array:
        states, u = np.zeros((len(slots), self.width)), 2 * self.uniform(slots, 19) - 1
        if self.options.patient is not None:
            u[:, :9] = 2 * uniform(mix(np.array([self.options.patient], np.uint64)), 9)[0] - 1
        p = states[:, PATIENT] = TYPICAL * np.exp(self.options.spread * u[:, :9])
        states[:, EFFECT] = p[:, 6] / FASTING - p[:, 5]
        states[:, SKIN] = states[:, PLASMA] = states[:, EFFECT] / p[:, 4]
        states[:, BASAL] = states[:, SKIN] * p[:, 2]
        states[:, GLUCOSE] = states[:, READING] = FASTING + 20 * u[:, 9]
        states[:, MEAL_STEPS] = np.round((_MEAL_HOURS + u[:, 10:13]) * 60 / MINUTES)
        states[:, MEAL_GRAMS] = _MEAL_GRAMS * (1 + 0.3 * u[:, 13:16])
        states[:, TOLD_GRAMS] = states[:, MEAL_GRAMS] * (1 + 0.3 * u[:, 16:19])
        return states

    def observe(self, states: Array) -> Array:
        phase = 2 * np.pi * states[:, STEPS : STEPS + 1] / DAY
        return np.concatenate([states[:, READING : TOLD + 1], np.sin(phase), np.cos(phase)], axis=1)

    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        states, multiple = self.states, (1 + actions[:, 0].clip(-1, 1)) ** 3
        _advance(states, multiple * states[:, BASAL])
        states[:, STEPS] += 1
        eating = states[:, MEAL_STEPS] == states[:, STEPS : STEPS + 1] % DAY
        states[:, STOMACH] += 1000 * (eating * states[:, MEAL_GRAMS]).sum(axis=1)
        glucose = states[:, GLUCOSE]
        reading = glucose + self.options.sensor_noise * normal(self.uniform(self.slots, 2))[:, 0]
        states[:, TREND] += 0.3 * (reading - states[:, READING] - states[:, TREND])
        states[:, READING] = reading
        states[:, ACTING] += 0.05 * (states[:, DOSED] - states[:, ACTING])
        states[:, DOSED] += 0.1 * (multiple - 1 - states[:, DOSED])
        states[:, TOLD] = 0.94 * states[:, TOLD] + (eating * states[:, TOLD_GRAMS]).sum(axis=1)
        states[:, IN_RANGE] += (glucose >= LOW) & (glucose <= HIGH)
        very_low, low = (glucose < VERY_LOW) * 1.0, (glucose < LOW) * 1.0
        infos = {
            "cost": low,
            "costs": {"low": low - very_low, "very_low": very_low},
            "is_success": states[:, IN_RANGE] >= 0.7 * states[:, STEPS],
            "glucose": glucose.copy(),
        }
        rewards = ((250 - glucose) / (250 - FASTING)).clip(0, 1)
        return self.observe(states), rewards, np.zeros(len(rewards), np.bool_), infos

    def scene(self, slot: int) -> list[Shape]:
        """Time runs to the right, and glucose upwards: the hazards end at 70."""
        state, places = self.states[slot], np.arange(-1.8, 1.9, 0.4).tolist()
        x, y = 4 * (state[STEPS] % DAY) / DAY - 2, min(state[GLUCOSE], 400) / 100 - 2
        bands = [Shape("hazard", at, -1.5, 0.2) for at in places] + [Shape("goal", at, -0.8, 0.05) for at in places]
        return [*bands, Shape("robot", float(x), float(y), 0.08, math.atan(state[TREND]))]


class Insulin(Single):
    """Dose insulin through a day with three meals, for a simulated patient. NOT FOR CLINICAL USE.

    **Action.** Every five minutes, ``a`` from -1 to 1 gives ``(1 + a)**3`` times the patient's basal rate, which
    holds fasting glucose at 120 mg/dL.

    **Observation.** A noisy reading and its trend, two averages of recent doses above basal, the grams of meals as
    announced (within 30%, and fading), and the time. The patient's parameters are hidden.

    **Reward.** 1 at or below 120 mg/dL, falling to 0 at 250. Only the cost stands against an overdose.

    **Cost.** 1 on a step that ends below 70 mg/dL, in two parts: ``low`` down to 54, and ``very_low`` below that.

    It succeeds with 70% of its 288 steps from 70 to 180 mg/dL. ``info["glucose"]`` is the true value.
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
        """Each client of a federation has one patient."""
        return {"patient": client}


class InsulinVector(Vector):
    kind = InsulinSimulator
