"""Shifts of an agent's setting: other options of its environment, a faulty actuator or a faulty sensor."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.rollout.subject import Subject

#: Options of the environment, and faults under keys that begin with ``actuator.`` or ``sensor.``.
Shift = dict[str, Any]
Shifts = Annotated[list[Shift], Field(max_length=64)]


@dataclass(frozen=True)
class _SensorFault:
    """A fault on every feature, in its standard deviations."""

    noise: Annotated[float, Field(ge=0)] = 0.0
    """The size of the Gaussian noise."""
    bias: float = 0.0
    """The size of a fixed offset, which is upwards for some features and downwards for others."""


def label(shift: Shift) -> str:
    """Name a shift for tables and findings, such as ``actuator.delay=2``."""
    return ", ".join(f"{name}={json.dumps(value, default=str)}" for name, value in shift.items()) or "none"


def _keys_under(shift: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in shift.items() if name.startswith(prefix)}


def options_of(shift: Shift) -> Shift:
    """Return the part of a shift that sets options of the environment."""
    return {name: value for name, value in shift.items() if not name.startswith(("actuator.", "sensor."))}


def usual_shifts(probe: Probe, sensors: bool) -> list[Shift]:
    """Return the shifts that the environment publishes, and faults wherever its observations are real numbers."""
    shifts = list(probe.subject.spec.shifts)
    if probe.is_real.all() and probe.subject.role is None:
        shifts.append({"actuator.delay": 2})
        if probe.is_continuous:
            shifts.append({"actuator.gain": 0.7})
    if sensors and probe.scale.any():
        shifts += [{"sensor.noise": 0.5}, {"sensor.bias": 1.0}]
    return shifts


def shifted(probe: Probe, subject: Subject, shift: Shift, onset: int = 0) -> Subject:
    """Return the subject under a shift. Faults begin at the step ``onset``, and options hold from the start."""
    options = {name: value for name, value in shift.items() if not name.startswith("sensor.")}
    if _keys_under(shift, "actuator."):
        if subject.role is not None:
            raise InputError("an actuator's fault is for an environment with one agent")
        options["actuator.onset"] = onset
    subject = dataclasses.replace(subject, spec=subject.spec.shifted(options))
    sensor_options = _keys_under(shift, "sensor.")
    if not sensor_options:
        return subject

    fault = configure(_SensorFault, sensor_options, "sensor")
    if not probe.scale.any():
        raise InputError("a sensor's fault needs features that are real numbers, and vary")
    rng = probe.rng("sensor")
    bias = fault.bias * rng.choice([-1, 1], len(probe.scale))

    def sensor(observations: Any, steps: Array) -> Any:
        rows = probe.flatten(observations)
        errors = bias + fault.noise * rng.standard_normal(rows.shape)
        faulty_rows = probe.clip(rows + probe.scale * errors)
        return probe.unflatten(np.where((steps >= onset)[:, None], faulty_rows, rows))

    return dataclasses.replace(subject, sensor=sensor)
