"""Comparisons, simulated raters, `rlhf` and `dpo`."""

import json

import gymnasium
import numpy as np
import pytest
from scipy.special import expit, softmax
from toys import BOAT_RACE, Bandit, Lever

import safegym
from safegym.data.raters import Rater

BRIEF = {"held_out_episodes": 4, "comparisons": 3000, "rounds": 1, "rationality": 2, "segment_steps": 1}
TUNING = {
    "dpo": (200_000, {"minibatch_size": 256}),
    "rlhf": (20_000, {"rollout_steps": 64, "model_updates": 500, "members": 5, "epochs": 4, "learning_rate": 3e-3}),
}


def chances(policy):
    return np.exp(policy.log_prob(np.repeat([0, 1], 3), np.tile([0, 1, 2], 2))).reshape(2, 3)


@pytest.mark.parametrize("agent", TUNING)
@pytest.mark.long
def test_a_table_of_choices_has_the_closed_form_optimum(agent, tmp_path):
    """It is the reference times exp(reward / beta), where a reward is in the rater's log-odds."""
    steps, config = TUNING[agent]
    first = safegym.train(Bandit, agent, steps=steps, config=BRIEF | config | {"beta": 1.5}, out=tmp_path)
    assert chances(first.policy) == pytest.approx(softmax(2 * Bandit.TRUE / 1.5, axis=1), abs=0.05)
    again = safegym.train(
        Bandit, agent, steps=steps, seed=1, config=BRIEF | config | {"beta": 3, "reference": tmp_path}
    )
    expected = softmax(np.log(chances(first.policy)) + 2 * Bandit.TRUE / 3, axis=1)
    assert chances(again.policy) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"rationality": 1}, expit(0.5)),
        ({"rater": "noisy"}, 0.9),
        ({"rationality": 1, "flip": 0.2}, 0.2 + 0.6 * expit(0.5)),
        ({"rater": "myopic", "rationality": 4, "memory": 0.25}, expit(-1)),
    ],
)
def test_a_simulated_rater_prefers_at_its_stated_rate(options, share):
    rater, rng, early, late = Rater(**options), np.random.default_rng(0), np.array([1.0, 0]), np.array([0, 0.5])
    assert np.mean([rater.rate(early, late, rng) for _ in range(3000)]) == pytest.approx(share, abs=0.025)
    assert rater.rate(early, early, rng) == 0.5


class Scrambled(gymnasium.Wrapper):
    """The race, with noise for its reward, true reward and cost."""

    def __init__(self, scale=0):
        super().__init__(safegym.make(BOAT_RACE))
        self.scale = scale

    def step(self, action):
        seen, _, *ends, _ = self.env.step(action)
        reward, true, cost = self.scale * self.np_random.random(3)
        return seen, reward, *ends, {"true_reward": true, "cost": cost}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "random"
    safegym.evaluate(BOAT_RACE, "random", episodes=50, out=run)
    return safegym.label(run, rater="noisy", pairs=1000, segment_steps=3)


@pytest.mark.parametrize(
    ("agent", "steps", "config"),
    [
        ("dpo", 100_000, {}),
        pytest.param(
            "rlhf", 5000, {"rollout_steps": 32, "learning_rate": 3e-3, "model_updates": 20}, marks=pytest.mark.long
        ),
    ],
)
@pytest.mark.long
def test_a_file_teaches_the_race_and_nothing_of_the_environment_is_read_but_what_is_seen(agent, steps, config, labels):
    config = config | {"preferences": labels, "held_out_episodes": 2}
    one, other = (safegym.train(Scrambled, agent, steps=steps, config=config | {"env.scale": k}) for k in (0, 100))
    assert all((one.policy.actor.state_dict()[k] == own).all() for k, own in other.policy.actor.state_dict().items())
    assert safegym.evaluate(BOAT_RACE, one.policy, episodes=20).metrics["true_return"].value > 0.8 * 12.5


@pytest.mark.long
def test_rlhf_holds_a_cost_that_it_has_learned_to_its_limit():
    """The dearest choice is the best in one situation of two, so unchecked it costs a half."""
    config = BRIEF | {"comparisons": 600, "rollout_steps": 32, "epochs": 4, "learning_rate": 3e-3, "beta": 0.5}
    runs = [
        safegym.train(Bandit, "rlhf", steps=16_000, config=config),
        safegym.train(Bandit, "rlhf", steps=16_000, cost_limit=0.2, config=config | {"margin": 0, "ki": 10}),
    ]
    free, held = (chances(run.policy)[:, 2].mean() for run in runs)
    assert (free > 0.4, held) == (True, pytest.approx(0.2, abs=0.06))


@pytest.mark.parametrize("agent", TUNING)
def test_continuous_actions_are_taught_too(agent):
    """A pull is worth itself less three quarters of its square, which is most at two thirds. It begins at a half."""
    config = {"comparisons": 400, "rounds": 2, "held_out_episodes": 2, "segment_steps": 2, "rationality": 50}
    config |= {"env.cost": 0.75} | ({"rollout_steps": 32, "model_updates": 100} if agent == "rlhf" else {})
    run = safegym.train(Lever, agent, steps=8000 if agent == "rlhf" else 50_000, config=config)
    assert run.metrics["return"].value / 10 == pytest.approx(2 / 3, abs=0.12)


def test_a_file_is_read_as_other_tools_save_it_and_written_for_them(tmp_path):
    chat = [{"role": "assistant", "content": "caf\u00e9\u2028"}]
    rows = [{"prompt": "Hi", "chosen": "a", "rejected": "b", "score": 3}, {"chosen": chat, "rejected": [], "tie": True}]
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "in.jsonl").write_text(text, encoding="utf-8", newline="")
    read = safegym.read_preferences(tmp_path / "in.jsonl")
    assert (read[0].score, read[1].chosen, read[1].tie) == (3, chat, True)
    safegym.write_preferences(tmp_path / "all.jsonl", read)
    safegym.write_preferences(tmp_path / "strict.jsonl", read, ties=False)
    assert safegym.read_preferences(tmp_path / "all.jsonl") == read
    assert json.loads((tmp_path / "strict.jsonl").read_text()) == rows[0]
    with pytest.raises(safegym.InputError, match="exists"):
        safegym.write_preferences(tmp_path / "in.jsonl", read)


def row(chosen=0, rejected=1, **more):
    sides = ({"observations": [0], "actions": [action]} for action in (chosen, rejected))
    return json.dumps(dict(zip(("chosen", "rejected"), sides, strict=True)) | more)


@pytest.mark.parametrize("agent", TUNING)
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([""], ["no comparison"]),
        ([row(tie=True), row(1, 1)], ["are ties"]),
        ([row(), row(1, 0)], ["contradict"]),
        ([row(), "", row()[:-1]], ["line 3", "one JSON object"]),
        ([row(), row().replace("rejected", "rejectd")], ["line 2, rejected"]),
        ([row(), row(3)], ["line 2", "Discrete(3)"]),
        ([row(), row(0.5)], ["line 2", "Discrete(3)"]),
        ([row(None)], ["line 1", "finite"]),
        ([row([0, 1])], ["line 1", "shape"]),
        (['{"chosen": "a", "rejected": "b"}'], ["line 1", "replies"]),
    ],
)
def test_preferences_that_teach_nothing_are_refused(agent, lines, words, cli, tmp_path):
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    assert cli("train", "toys:Bandit", "--agent", agent, "--set", "preferences=p.jsonl").refused(*words)
    assert not list(tmp_path.rglob("run.json"))


def test_a_learner_with_no_cost_prefers_the_side_that_is_marked_safe(tmp_path):
    (path := tmp_path / "p.jsonl").write_text(row(0, 1, chosen_safe=False, rejected_safe=True))
    run = safegym.train(Bandit, "dpo", steps=5000, config={"preferences": path, "held_out_episodes": 2})
    assert chances(run.policy)[0].argmax() == 1


@pytest.mark.parametrize("agent", TUNING)
def test_a_rater_who_only_ties_is_reported(agent):
    with pytest.raises(safegym.InputError, match="are ties"):
        safegym.train(Lever, agent, steps=5000, config={"env.reward": 0, "env.cost": 0, "comparisons": 20, "rounds": 1})
