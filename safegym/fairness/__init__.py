"""Gaps between groups, remedies for them, and recourse for a person who was refused."""

from safegym.fairness.changes import Recourse, recourse
from safegym.fairness.gaps import metrics
from safegym.fairness.remedies import GroupThresholds, reweight

__all__ = ["GroupThresholds", "Recourse", "metrics", "recourse", "reweight"]
