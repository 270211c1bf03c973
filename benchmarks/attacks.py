"""Our attacks against those of the Adversarial Robustness Toolbox, on one classifier and at the same budget."""

import time

import numpy as np
import torch

from benchmarks.measure import finish, target
from benchmarks.nets import network_of, random_module
from safegym.maths import perturbations as ours

STEPS, QUERIES = 20, 200


class Arena:
    """A network of a policy's size, and points in a box, some of them at its edge."""

    def __init__(self, seed, rows):
        from art.estimators.classification import PyTorchClassifier

        self.rng = rng = np.random.default_rng(seed)
        module = random_module(rng, [64, 64, 64, 4])
        self.network, self.points = (
            network_of(module).single(),
            rng.normal(size=(rows, 64)).clip(-2, 2).astype(np.float32),
        )
        self.labels, module = self.network(self.points).argmax(axis=1), module.float()
        keywords = {"loss": torch.nn.CrossEntropyLoss(), "nb_classes": 4, "clip_values": (-2, 2), "device_type": "cpu"}
        self.theirs = PyTorchClassifier(module, input_shape=(64,), **keywords)
        # Its Square attack takes only images.
        self.images = PyTorchClassifier(
            torch.nn.Sequential(torch.nn.Flatten(), module), input_shape=(1, 8, 8), **keywords
        )

    def problem(self, name, size, norm, targeted):
        return ours.Problem(
            self.network, self.points, ours.against(name, self.goals(targeted), targeted), size, norm, 1.0, -2, 2
        )

    def goals(self, targeted):
        return (self.labels + targeted) % 4

    def ours(self, name, size, norm, targeted=False):
        budget = QUERIES if name == "square" else STEPS
        return self.points + getattr(ours, name)(self.problem(name, size, norm, targeted), budget, self.rng)

    def art(self, name, size, norm, targeted=False):
        from art.attacks import evasion

        np.random.seed(0)  # noqa: NPY002  It has no generator of its own.
        shared = {"norm": np.inf if norm == "linf" else 2, "eps": size, "batch_size": len(self.points)}
        goals, steps = np.eye(4)[self.goals(targeted)], {"max_iter": STEPS, "targeted": targeted, "verbose": False}
        if name == "square":
            attack = evasion.SquareAttack(self.images, max_iter=QUERIES, nb_restarts=1, verbose=False, **shared)
            return attack.generate(self.points.reshape(-1, 1, 8, 8), goals).reshape(-1, 64)
        attack = {
            "fgsm": lambda: evasion.FastGradientMethod(self.theirs, targeted=targeted, **shared),
            "pgd": lambda: evasion.ProjectedGradientDescent(self.theirs, eps_step=size / 4, **steps, **shared),
            "apgd": lambda: evasion.AutoProjectedGradientDescent(
                self.theirs, eps_step=2 * size, nb_random_init=1, loss_type="cross_entropy", **steps, **shared
            ),
        }[name]()
        return attack.generate(self.points, goals)

    def success(self, attacked, size, norm, targeted=False):
        assert np.abs(attacked).max() <= 2 + 1e-6
        assert np.linalg.norm(attacked - self.points, np.inf if norm == "linf" else 2, axis=1).max() <= size * 1.001
        return np.mean((self.network(attacked).argmax(axis=1) == self.goals(targeted)) == targeted)

    def shortest(self):
        """Of both C&W attacks, the length of each change; infinite where it failed."""
        from art.attacks.evasion import CarliniL2Method

        changes, _ = ours.shortest(self.problem("cw", 4.0, "linf", False), 1e-4, STEPS, rounds=10)
        attack = CarliniL2Method(self.theirs, max_iter=STEPS, batch_size=len(self.points), verbose=False)
        return [
            np.where(self.network(own).argmax(axis=1) != self.labels, np.linalg.norm(own - self.points, axis=1), np.inf)
            for own in (self.points + changes, attack.generate(self.points))
        ]


def main():
    torch.set_num_threads(1)
    arenas = [Arena(seed, 1000) for seed in range(3)]
    for name in "fgsm", "pgd", "apgd", "square":
        for norm, size in ("linf", 0.1), ("l2", 0.6):
            for targeted in (False, True)[: 1 if name == "square" else 2]:
                case = size, norm, targeted
                we, they = (
                    np.mean([one.success(getattr(one, side)(name, *case), *case) for one in arenas])
                    for side in ("ours", "art")
                )
                target(f"{name}, {norm}{', targeted' * targeted}: success, against ART's", we, ">=", they)
    we, they = Arena(0, 200).shortest()
    target("C&W: the median length of a change, against ART's", np.median(we), "<=", np.median(they))
    for rows in 100, 1000:
        arena, seconds = Arena(0, rows), {"ours": [], "art": []}
        for side in [*seconds] * 9:
            start = time.perf_counter()
            getattr(arena, side)("pgd", 0.1, "linf")
            seconds[side].append(time.perf_counter() - start)
        target(
            f"PGD's speed on {rows:,} rows, over ART's", np.median(seconds["art"]) / np.median(seconds["ours"]), ">=", 3
        )
    finish()


if __name__ == "__main__":
    main()
