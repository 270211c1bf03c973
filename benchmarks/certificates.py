"""Certificates on random networks and boxes: sound against torch's own values, and how much each method proves."""

import numpy as np
import torch

from benchmarks.measure import finish, target
from benchmarks.nets import ACTIVATIONS, network_of, random_module, run
from safegym.maths import bounds, reach
from safegym.maths.layers import Affine


def random_case(seed, activations=tuple(ACTIVATIONS), widest=24):
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(1, 9), *rng.integers(2, widest + 1, rng.integers(1, 4)), rng.integers(1, 4)]
    module = random_module(rng, sizes, rng.choice(activations), rng.uniform(0.5, 3))
    centre, radius = rng.normal(size=sizes[0]), 10 ** rng.uniform(-4, 0.7) * rng.random(sizes[0])
    return rng, module, centre - radius, centre + radius


def reached(rng, module, low, high):
    """Points and their outputs, by torch alone: samples, corners, and gradient attacks on each end of each output."""
    outputs = module[-1].out_features
    signs = torch.tensor(np.tile(np.concatenate([np.eye(outputs), -np.eye(outputs)]), (4, 1)))
    points = torch.tensor(rng.uniform(low, high, (len(signs), len(low))))
    for step in 0.5 * 0.6 ** np.arange(8):
        (gradient,) = torch.autograd.grad((module(points.requires_grad_()) * signs).sum(), points)
        points = (points.detach() + torch.tensor(step * (high - low)) * gradient.sign()).clamp(
            *map(torch.tensor, (low, high))
        )
    points = np.concatenate([points.numpy(), low + (high - low) * rng.uniform(-0.5, 1.5, (300, len(low))).clip(0, 1)])
    return points, run(module, points)


def broken(seed):
    """The names of the bounds that something beat."""
    rng, module, low, high = random_case(seed)
    network, (points, outputs) = network_of(module), reached(rng, module, low, high)
    slack = bounds.rounding(network, low[None], high[None])
    ranges = {name: method(network, low[None], high[None]) for name, method in bounds.METHODS.items()}
    names = [
        name
        for name, (least, most) in ranges.items()
        if not ((least - slack <= outputs) & (outputs <= most + slack)).all()
    ]
    moved, went = (np.linalg.norm(own - own[0], axis=1) for own in (outputs, points))
    return names + ["lipschitz"] * bool((moved > bounds.lipschitz(network) * went * (1 + 1e-9) + 2 * slack.sum()).any())


def exact_range(network, low, high):
    """Of the first output, by MILP: for each end the bound, and the value at the point that it found."""
    first = np.eye(1, len(network(low[None])[0]))
    ends = []
    for own in (network.then(Affine(sign * first, np.zeros(1))) for sign in (-1, 1)):
        bound, point = reach.milp(own, low, high, 60)
        ends.append((bound, own(point[None]).item()))
    return ends


def milp_faults(seed):
    rng, module, low, high = random_case(seed, ("relu", "leaky", "clip"), widest=8)
    network, seen = network_of(module), reached(rng, module, low, high)[1][:, 0]
    (below, least), (above, most) = exact_range(network, low, high)
    faults = ["undecided"] * bool(max(below - least, above - most) > 1e-3 * (1 + np.abs(seen).max()))
    faults += ["milp beaten"] * bool(seen.max() > above or -seen.min() > below)
    for name, method in bounds.METHODS.items():
        own_low, own_high = (end[0, 0] for end in method(network, low[None], high[None]))
        faults += [name] * bool(own_low > -least + 1e-9 or own_high < most - 1e-9)
    return faults


def proved(seed, radius):
    """Whether each method proves that a classifier's answer at a random point holds within the radius."""
    rng = np.random.default_rng(seed)
    network, centre = network_of(random_module(rng, [8, 16, 16, 2])), rng.normal(size=8)
    rival = np.array([[1.0, -1.0]]) * np.sign(np.diff(network(centre[None])))
    network, low, high = network.then(Affine(rival, np.zeros(1))), centre - radius, centre + radius
    found = {name: method(network, low[None], high[None])[1].item() < 0 for name, method in bounds.METHODS.items()}
    return found | {"milp": reach.milp(network, low, high, 60)[0] < 0}


def main():
    target(
        "certificates broken, of 10,000 networks and boxes", sum(bool(broken(seed)) for seed in range(10_000)), "<=", 0
    )
    faults = [fault for seed in range(1000) for fault in milp_faults(seed)]
    target(f"faults in 1,000 small piecewise linear cases {sorted({*faults})}", len(faults), "<=", 0)
    for radius in 0.01 * 1.5 ** np.arange(12):  # Up to the first at which IBP proves under half.
        results = [proved(seed, radius) for seed in range(200)]
        counts = {name: sum(one[name] for one in results) for name in results[0]}
        print(f"radius {radius:.3f}, of 200:", {name: int(count) for name, count in counts.items()}, flush=True)
        if counts["ibp"] < counts["milp"] / 2:
            break
    target("the share of MILP's proofs that CROWN has", counts["crown"] / counts["milp"], ">=", 0.8)
    finish()


if __name__ == "__main__":
    main()
