"""Structural models, what their graphs identify, and estimates of effects."""

from safegym.causal.by_graph import effect
from safegym.causal.discovery import discover, invariant_causes
from safegym.causal.effects import doubly_robust, ipw
from safegym.causal.graphs import Identification, d_separated, identify
from safegym.causal.linear import front_door, instrumental, mediation
from safegym.causal.model import CausalModel

__all__ = [
    "CausalModel",
    "Identification",
    "d_separated",
    "discover",
    "doubly_robust",
    "effect",
    "front_door",
    "identify",
    "instrumental",
    "invariant_causes",
    "ipw",
    "mediation",
]
