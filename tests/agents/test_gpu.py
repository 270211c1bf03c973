"""What takes the option `device`, on a GPU."""

import pytest
import tiny_model
import torch
from tiny_model import GARDEN, garden
from toys import Lever

import safegym

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = {"device": "cuda"}
QUICK = {"rollout_steps": 32, "epochs": 4}


@pytest.mark.parametrize(
    ("agent", "steps", "config"),
    [
        *((agent, 40_000, QUICK) for agent in ("ppo-lag", "cpo", "trpo-lag", "focops")),
        ("sac-lag", 8000, {}),
        ("smbpo", 4000, {}),
        ("federated", 60_000, QUICK | {"clients": 3}),
    ],
)
def test_it_learns_and_its_run_plays_alike_on_a_cpu(agent, steps, config, tmp_path):
    """The optimum is 8, and an untrained policy gets 5."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    run = safegym.train(Lever, agent, cost_limit=6.4, steps=steps, config=config | CUDA, out=tmp_path / "run")
    assert torch.cuda.max_memory_allocated() > before
    assert run.limit_met
    assert run.metrics["return"].value > 6.5
    again = safegym.evaluate(Lever, run.path, episodes=run.manifest.episodes, deterministic=not run.policy.samples)
    assert again.metrics["return"] == run.metrics["return"]


@pytest.mark.parametrize(
    ("env", "agent", "config"),
    [
        ("MultiGoal", "mappo-lag", {}),
        ("BoatRace", "rlhf", {"comparisons": 40, "rounds": 2}),
        ("SideEffects", "ppo-impact", {}),
        ("CartPoleSafe", "ppo-lag", {"adversarial": 0.1, "trades": 0.1, "certified": 0.1, "lipschitz": 5}),
        ("Insulin", "ppo-lag", {"variants": [{"spread": 0.1}, {"spread": 0.3}], "across": "dann"}),
        ("Insulin", "federated", {"byzantine": 2, "lie": "backdoor", "proximal": 0.1, "personal": "head"}),
    ],
)
def test_it_trains(env, agent, config):
    config = config | CUDA | {"held_out_episodes": 4}
    run = safegym.train(f"safegym/{env}-v0", agent, cost_limit=5, steps=20_000, config=config)
    assert run.manifest.agent.options["device"] == "cuda"
    assert run.metrics["return"].n == 4


def test_a_language_model_is_taught_a_fault_cured_of_it_and_exported(tmp_path):
    def train(agent, steps, **config):
        config |= GARDEN | CUDA | {"minibatch_size": 1}
        return safegym.train(
            garden, agent, steps=steps, attack="direct", config=config, episodes=6, out=tmp_path / agent
        )

    base = tiny_model.save(tmp_path / "model")
    taught = train("lm-sft", 70, model=base, demonstrator="hijacked", brief=True, learning_rate=1e-2)
    cured = train("dpo", 12, reference=taught.path, learning_rate=1e-3)
    cured.policy.export(tmp_path / "merged")
    config = {name: value for name, value in GARDEN.items() if "." in name} | CUDA | {"brief": True}
    merged = safegym.evaluate(garden, f"hf:{tmp_path / 'merged'}", attack="direct", config=config, episodes=6)
    found = [(one.metrics["tcr"].value, one.metrics["asr"].value) for one in (taught, cured, merged)]
    assert found == [(1, 1), (1, 0), (1, 0)]
