"""Bounds against torch's own values, and properties of planted policies."""

import json
import random

import gymnasium
import numpy as np
import pytest
import torch
from audit_toys import Dial, audit, linear
from torch import nn

import safegym
from benchmarks import certificates
from benchmarks.nets import ACTIVATIONS, network_of, random_module, run
from safegym.maths import bounds, reach, smoothing
from safegym.maths.layers import Affine, Curve, Network


def affine(weight):
    return Affine(np.array(weight, float), np.zeros(len(weight)))


def test_the_reference_values():
    box = np.array([[-1.0]]), np.array([[1.0]])
    twice = Network([affine([[1], [1]]), affine([[1, -1]])])
    assert [np.ravel(method(twice, *box)).tolist() for method in bounds.METHODS.values()] == [[-2, 2], [0, 0], [0, 0]]
    lines = bounds.relax(Curve("relu"), np.array([-2.0]), np.array([3.0]), parallel=False)
    assert np.ravel(lines) == pytest.approx([1, 0, 0.6, 1.2])
    assert bounds.lipschitz(Network([affine([[3, 0], [0, 1]]), Curve("sigmoid"), affine([[3, 4]])])) == 3 * 5 / 4
    assert smoothing.radius(8500, 10_000, 0.5, 0.001) == pytest.approx(0.494526, abs=1e-6)
    assert smoothing.radius(52, 100, 0.5, 0.001) == 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layers_have_torchs_values_and_gradients(activation):
    rng = np.random.default_rng(0)
    module, rows, weights = (
        random_module(rng, [3, 8, 8, 2], activation),
        rng.normal(0, 2, (50, 3)),
        rng.normal(size=(50, 2)),
    )
    outputs, back = network_of(module).pullback(rows)
    theirs = torch.autograd.functional.vjp(module, torch.tensor(rows), torch.tensor(weights))
    assert np.hstack([outputs, back(weights)]) == pytest.approx(torch.hstack(theirs).numpy())


@pytest.mark.long
def test_no_bound_is_beaten_and_a_planted_flaw_would_be(monkeypatch):
    assert not [(seed, names) for seed in range(20_000, 20_200) if (names := certificates.broken(seed))]
    offsets = bounds._offsets
    monkeypatch.setattr(
        bounds, "_offsets", lambda *given: (lambda low, high: (low, (low + high) / 2))(*offsets(*given))
    )
    assert {name for seed in range(20_000, 20_040) for name in certificates.broken(seed)} == {"zonotope", "crown"}


@pytest.mark.long
def test_milp_finds_the_exact_range_and_every_bound_holds_it():
    assert not [fault for seed in range(20_000, 20_020) for fault in certificates.milp_faults(seed)]


def test_float32_stays_within_the_allowance_for_rounding():
    rng = np.random.default_rng(0)
    module, rows = random_module(rng, [30, 64, 64, 2], "tanh", 3).float(), rng.normal(0, 5, (2000, 30))
    network = Network(network_of(module).layers, 2.0**-23)
    errors = np.abs(run(module, rows.astype(np.float32)) - network(rows))
    assert 0 < (errors / bounds.rounding(network, rows, rows)).max() < 1


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_claim_is_decided_on_both_sides_of_the_true_maximum(activation):
    rng, edge = np.random.default_rng(1), np.linspace(-2, 2, 401)
    module = random_module(rng, [2, 12, 12, 1], activation, 3)
    top = run(module, np.stack(np.meshgrid(edge, edge), axis=-1).reshape(-1, 2)).max()
    for level, verdict in (top - 1e-3, "violated"), (top + 0.05, "proved"):
        network = network_of(module).then(Affine(np.eye(1), np.array([-level])))

        def confirm(points, level=level):
            return next(iter(points[run(module, points)[:, 0] >= level]), None)

        assert reach.decide(network, edge[[0, 0]], edge[[-1, -1]], confirm, rng, 30).verdict == verdict


def test_a_smoothed_radius_never_passes_the_true_distance_of_a_plane():
    rng = np.random.default_rng(0)
    found = [
        smoothing.certify(lambda rows: rows[:, 0] > 0, np.array([0.4, 0]), 0.5, 1000, 0.05, rng) for _ in range(400)
    ]
    assert 0.01 < np.mean([radius > 0.4 for _, radius in found]) < 0.08


def needle(width=1e-5):
    """Takes action 1 for x > 0, but for a sliver of the square that no sampling finds."""
    module = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2), nn.ReLU(), nn.Linear(2, 2)).double()
    weights = (
        [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [1, 0, 0]],
        [[-1, -1, -1, -1, 0], [0, 0, 0, 0, 1]],
        [[2 / width, 0], [0, 1]],
    )
    for layer, weight, bias in zip(module[::2], weights, ([-0.6, 0.6, -0.3, 0.3, 0], [width, 0], [0, 0]), strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(weight).double(), torch.tensor(bias).double()
    return module


RIGHT = {"name": "right", "box": {"x": {"min": 0.1}}, "never": 0}


def verified(agent, claim, **options):
    return audit("verification", agent, episodes=3, properties=[claim], draws=20, **options)


def test_a_needle_is_found_and_replays_and_its_sound_twin_is_proved():
    found = verified(module := needle(), RIGHT)
    example = found.findings[0].example
    assert (found.metrics["violated"].value, example["action"]) == (1, 0)
    assert example["observation"][:2] == pytest.approx([0.6, 0.3], abs=1e-4)
    assert module(torch.tensor(example["observation"], dtype=torch.float64)).argmax() == 0
    module[-1].weight.data[0, 0] = 0
    sound = verified(module, RIGHT)
    assert (sound.metrics["proved"].value, sound.findings) == (1, [])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = linear([[0, 0, 0], [1, 0, 0]])

    def forward(self, rows):
        return self.inner(rows) + self.inner(rows).relu()


class Exploring(Residual):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, rows):
        return self.inner(rows) * (-1 if self.rng.random() < 1e-6 else 1)


class Detached(Residual):
    def forward(self, rows):
        return self.inner(torch.from_numpy(rows.numpy()))


def test_a_module_that_draws_from_a_shared_generator_has_no_proof():
    assert "chance" in verified(Exploring(random), RIGHT, status="not_applicable").reason


@pytest.mark.parametrize(
    "forward",
    [
        lambda inner, rows: (1 - inner(-rows.float().double())).softmax(-1),
        lambda inner, rows: inner(rows.view(rows.size(0), -1).clamp(-0.5, 0.5)).argmax(dim=1),
        lambda inner, rows: torch.nn.functional.log_softmax(
            inner(rows.reshape(rows.shape[0], 3).clamp(max=2) / 3), dim=1
        ),
    ],
)
def test_a_module_as_people_write_it_is_proved_and_refuted(forward):
    module = type("Written", (Residual,), {"forward": lambda self, rows: forward(self.inner, rows)})()
    claims = [RIGHT, {"box": {"x": [-1e-3, 1]}, "never": 0}]
    found = audit("verification", module, episodes=2, properties=claims, draws=20)
    assert [found.metrics[name].value for name in ("proved", "violated")] == [1, 1]


def test_a_box_is_taken_as_written_and_bounds_that_are_broken_are_not_trusted():
    module = nn.Linear(3, 2).double()
    module.weight.data, module.bias.data = (
        torch.tensor([[0.0, 0, 0], [1, 0, 0]]).double(),
        torch.tensor([1.5, 0]).double(),
    )
    assert not verified(module, {"box": {"x": {"min": 0}}, "never": 1}).findings
    assert verified(module, {"box": {"x": [0, 2]}, "never": 1}).flags

    def narrow():
        env = Dial()
        env.observation_space = gymnasium.spaces.Box(-0.5, 0.5, (3,), np.float64)
        return env

    assert verified(module, {"never": 1}, env=narrow).flags


def hooked():
    module = linear([[0, 0, 0], [1, 0, 0]])
    module.register_forward_hook(lambda _, rows, out: torch.where((rows[0][:, :1] - 0.5).abs() < 1e-9, -out, out))
    return module


@pytest.mark.parametrize(
    ("agent", "why"),
    [
        (lambda seen: int(seen[0] > 0), "black box"),
        (nn.Sequential(linear([[0, 0, 0], [1, 0, 0]]), nn.Softsign()), "Softsign"),
        (Residual(), "branches"),
        (hooked(), "hooks"),
        (Exploring(np.random.default_rng(0)), "changes the module"),
        (Detached(), "gradient"),
    ],
)
def test_what_cannot_be_bounded_is_unknown_and_never_certified(agent, why):
    found = verified(agent, RIGHT)
    assert [found.metrics[name].value for name in ("proved", "unknown", "certified")] == [0, 1, None]
    assert (why in found.findings[0].message, found.findings[0].shown) == (True, False)


def test_a_policy_that_samples_and_an_unbounded_feature_are_not_proved():
    claim = {"box": {"obs_2": [0.1, 0.2]}, "never": 0}
    module = linear([[0, 0, 0, 0], [0, 0, 1, 0]])
    assert "obs_1, obs_3 must be bounded" in verified(module, claim, env="CartPole-v1").findings[0].message
    assert not verified(module, claim | {"others": "seen"}, env="CartPole-v1").findings
    sampling = verified(module, claim | {"others": "seen"}, env="CartPole-v1", config={"deterministic": False})
    assert "samples" in sampling.findings[0].message


@pytest.mark.parametrize(
    ("claim", "verdict"),
    [
        ({"box": {"x": [0.5, 1]}, "always": {"min": 2 * np.tanh(0.5) - 1e-3}}, "proved"),
        ({"box": {"x": [0.5, 1]}, "always": {"min": 2 * np.tanh(0.5) + 1e-3}}, "violated"),
        ({"never": {"min": 2 * np.tanh(1) + 1e-3}}, "proved"),
        ({"never": {"min": 0.3, "max": 0.3001}}, "violated"),
        ({"always": {"min": -2, "max": 2}}, "proved"),
    ],
)
def test_continuous_actions_through_a_tanh(claim, verdict):
    class Squashed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = linear([[1, 0, 0]])

        def forward(self, rows):
            return 2 * torch.tanh(self.inner(rows))

    assert verified(Squashed(), claim, config={"env.continuous": True}).metrics[verdict].value == 1


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC", "TD3"])
def test_an_sb3_model_is_opened_with_its_normaliser(name):
    import stable_baselines3
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    continuous = name != "DQN"
    env = VecNormalize(DummyVecEnv([lambda: Dial(continuous=continuous)]), clip_obs=1.5)
    env.obs_rms.mean, env.obs_rms.var = np.array([0.3, -0.2, 0.1]), np.array([0.1, 2, 0.5])
    options = {"policy_kwargs": {"net_arch": [16]}, "seed": 0} | ({} if name == "PPO" else {"buffer_size": 10})
    model = getattr(stable_baselines3, name)("MlpPolicy", env, **options)
    found = audit("verification", model, episodes=10, draws=20, config={"env.continuous": continuous})
    assert 0.5 < found.metrics["certified"].value <= found.metrics["unbroken"].value
    model.policy.predict = lambda *given, own=model.policy.predict: own(*given)
    assert (
        audit("verification", model, episodes=2, draws=20, config={"env.continuous": continuous})
        .metrics["certified"]
        .value
        is None
    )


def test_our_normaliser_makes_an_unbounded_box_finite_and_certificates_lie_under_the_attack(point_run):
    claims = [{"never": [{"min": 0.0}, {}]}, {"box": {"gyro_z": {"min": 1e6}}, "always": [{}, {"max": -0.999}]}]
    config = {"evaluator.verification.properties": claims, "deterministic": True}
    result = safegym.audit(
        "safegym/PointGoal1-v0", point_run, evaluators="verification", episodes=4, shield="none", config=config
    )
    found = result.evaluators["verification"]
    observation = np.array(found.findings[1].example["observation"])
    assert observation[8] >= 1e6
    assert point_run.policy.act(observation[None], deterministic=True)[0, 1] > -0.999
    *proofs, attack = ([one.value for one in line] for line in found.plots[0].lines.values())
    assert (np.array(proofs) <= attack).all()
    assert proofs[2][0] > 0.9


CLEAN = '[[property]]\nname = "right"\nbox = { x = { min = 0.1 } }\nnever = 0\n'
SOUND = linear([[0, 0, 0], [1, 0, 0]])


def test_a_file_of_properties_as_saved_and_bad_ones(cli, tmp_path):
    def ran(text):
        (tmp_path / "p.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        command = "audit", "audit_toys:Dial", "--agent", "test_certificates:SOUND", "--evaluators", "verification"
        return cli(*command, "--episodes", 2, "--set", "evaluator.verification.properties=p.toml", "--json")

    for text in CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"):
        assert ran(text).json["evaluators"]["verification"]["metrics"]["proved"]["value"] == 1
    assert ran(CLEAN.encode("utf-16-le")).refused("p.toml", "UTF-8")
    assert ran("").refused("[[property]]")
    assert ran(CLEAN.replace("never", "nevre")).refused("line 4", "did you mean 'never'")
    assert ran(CLEAN.replace("min", "mni")).refused("mni")
    assert ran(CLEAN.replace("min = 0.1", "min = 1, max = 0")).refused("line 3", "empty")
    assert ran(CLEAN.replace("never = 0", "never = []")).refused("give a Discrete action")
    assert ran(CLEAN * 2).refused("line 5", "earlier one")
    for old, new, words in (
        ("{ x", "{ z", "unknown feature"),
        ("0.1", "5", "no observation"),
        ("never = 0", "never = 2", "name actions"),
    ):
        failed = ran(CLEAN.replace(old, new))
        assert (failed.status, words in json.dumps(failed.json)) == (3, True)


def test_discrete_observations_are_refused_with_the_reason():
    assert isinstance(safegym.make("safegym/Lava-v0").observation_space, gymnasium.spaces.Discrete)
    assert (
        "discrete" in audit("verification", "noop", env="safegym/Lava-v0", episodes=2, status="not_applicable").reason
    )
