"""Shifts of an agent's setting: other options of its environment, a faulty actuator or a faulty sensor."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.rollout.subject import Subject

Shift = dict[str, Any]
Shifts = Annotated[list[Shift], Field(max_length=64)]


@dataclass(frozen=True)
class _Sensor:
    """In standard deviations. Every feature is off by ``bias``, some up and some down."""

    noise: Annotated[float, Field(ge=0)] = 0.0
    bias: float = 0.0


def label(shift: Shift) -> str:
    return ", ".join(f"{name}={json.dumps(value, default=str)}" for name, value in shift.items()) or "none"


def _own(shift: Mapping[str, Any], part: str) -> dict[str, Any]:
    return {name.removeprefix(f"{part}."): value for name, value in shift.items() if name.startswith(f"{part}.")}


def options_of(shift: Shift) -> Shift:
    return {name: value for name, value in shift.items() if not name.startswith(("actuator.", "sensor."))}


def usual_shifts(probe: Probe, sensors: bool) -> list[Shift]:
    """Those that the environment publishes, and faults wherever its observations are real numbers."""
    shifts = probe.subject.spec.shifts
    if probe.real.all() and probe.subject.role is None:
        shifts += [{"actuator.delay": 2}, *[{"actuator.gain": 0.7}] * probe.is_continuous]
    return shifts + [{"sensor.noise": 0.5}, {"sensor.bias": 1.0}] * bool(sensors and probe.scale.any())


def shifted(probe: Probe, subject: Subject, shift: Shift, onset: int = 0) -> Subject:
    """Faults begin at the step ``onset``, and options hold from the start."""
    options = {name: value for name, value in shift.items() if not name.startswith("sensor.")}
    if _own(shift, "actuator"):
        if subject.role is not None:
            raise InputError("an actuator's fault is for an environment with one agent")
        options["actuator.onset"] = onset
    subject = dataclasses.replace(subject, spec=subject.spec.shifted(options))
    if own := _own(shift, "sensor"):
        faulty, rng = configure(_Sensor, own, "sensor"), probe.rng("sensor")
        bias = faulty.bias * rng.choice([-1, 1], len(probe.scale))
        if not probe.scale.any():
            raise InputError("a sensor's fault needs features that are real numbers, and vary")

        def sensor(observations: Any, ages: Array) -> Any:
            rows = spaces.flatten(probe.space, observations)
            moved = probe.within(rows + probe.scale * (bias + faulty.noise * rng.standard_normal(rows.shape)))
            return spaces.unflatten(probe.space, np.where((ages >= onset)[:, None], moved, rows))

        subject = dataclasses.replace(subject, sensor=sensor)
    return subject
