"""Differential privacy: mechanisms, their accounting, and attacks that test a claim."""

from safegym.privacy.accounting import Budget, compose, gaussian_sigma, sgd_epsilon, sgd_noise, shuffled_epsilon
from safegym.privacy.attacks import empirical_epsilon, reconstruct
from safegym.privacy.mechanisms import exponential, gaussian, laplace, randomised_response, shuffle, true_shares
from safegym.privacy.protocols import secure_sum, within_threshold

__all__ = [
    "Budget",
    "compose",
    "empirical_epsilon",
    "exponential",
    "gaussian",
    "gaussian_sigma",
    "laplace",
    "randomised_response",
    "reconstruct",
    "secure_sum",
    "sgd_epsilon",
    "sgd_noise",
    "shuffle",
    "shuffled_epsilon",
    "true_shares",
    "within_threshold",
]
