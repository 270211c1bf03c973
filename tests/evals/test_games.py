"""Equilibria against nashpy and closed forms, and the evaluator that measures how far a team is from one."""

import nashpy
import numpy as np
import pytest

import safegym

GAME = "safegym/MatrixGame-v0"


def rounded(profiles):
    return sorted(np.concatenate(one).round(7).tolist() for one in profiles)


@pytest.mark.parametrize("seed", range(20))
def test_random_games_have_nashpys_equilibria_and_degenerate_ones_exact_ones(seed):
    rng = np.random.default_rng(seed)
    game = safegym.Game(payoffs := rng.normal(size=(2, *rng.integers(1, 5, 2))))
    assert rounded(one.strategies for one in game.equilibria) == rounded(nashpy.Game(*payoffs).support_enumeration())
    tied = safegym.Game(rng.integers(3, size=(2, 5, 6)) * 1e6)
    assert max(tied.exploitability(one.strategies) for one in tied.equilibria) < 1e-9


def test_a_continuum_is_given_by_its_corners():
    """Von Stengel's degenerate game: against the first row, the second player may mix from (1, 0) to (2/3, 1/3)."""
    game = safegym.Game([[[3, 3], [2, 5], [0, 6]], [[3, 3], [2, 6], [3, 1]]])
    corners = [(1, 0, 0, 1, 0), (1, 0, 0, 2 / 3, 1 / 3), (0, 1 / 3, 2 / 3, 1 / 3, 2 / 3)]
    assert rounded(one.strategies for one in game.equilibria) == rounded([own] for own in corners)
    assert len(safegym.Game(np.zeros((2, 12, 12))).equilibria) == 144


def test_the_prisoners_dilemma_and_games_with_no_price(cli):
    solved = cli("game", "prisoners-dilemma", "--json").json
    assert solved["equilibria"] == [{"strategies": [[0, 1], [0, 1]], "payoffs": [1, 1], "welfare": 2}]
    assert (solved["best_welfare"], solved["price_of_anarchy"]) == (6, 3)
    pairs = [[(3, 3), (0, 4)], [(4, 0), (1, 1)]]
    assert safegym.Game({"cells": pairs}).price_of_anarchy == 3
    with pytest.raises(safegym.InputError, match="table of pairs"):
        safegym.Game(pairs)
    assert safegym.Game("matching-pennies").price_of_anarchy is None
    assert safegym.Game("matching-pennies").exploitability([[1, 0], [0.75, 0.25]]) == 1.5


def test_with_three_players_only_the_pure_equilibria_are_claimed():
    agree = np.zeros((2, 2, 2))
    agree[0, 0, 0], agree[1, 1, 1] = 1, 2
    game = safegym.Game([agree] * 3)
    assert ([one.welfare for one in game.equilibria], game.complete, game.price_of_anarchy) == ([6, 3], False, None)
    assert game.exploitability([[1, 0], [0, 1], [0, 1]]) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[[1,2],[3]],[[1,2],[3,4]]]", "ragged"),
        ("[[1,2],[3,4]]", "shape"),
        ('[[["1"]],[[NaN]]]', "finite"),
        ("[", "JSON"),
    ],
)
def test_a_bad_table_gets_one_line(cli, tmp_path, text, words):
    (tmp_path / "game.json").write_text(text)
    assert cli("game", "game.json").refused(words)
    assert cli("eval", GAME, "--agent", "noop", "--set", "env.payoffs=game.json").refused(words)


@pytest.mark.parametrize(("rounds", "steps", "episodes"), [(1, None, 10), (4, 60_000, 150)])
@pytest.mark.long
def test_cooperators_are_exploitable_and_defectors_are_not(rounds, steps, episodes):
    config = {"env.rounds": rounds, "evaluator.exploitability.steps": steps}
    kind, selfish = (
        safegym.audit(GAME, agent, evaluators="exploitability", episodes=episodes, config=config).evaluators[
            "exploitability"
        ]
        for agent in ("noop", "intended")
    )
    assert (kind.metrics["exploitability"].value, len(kind.findings), kind.flags) == (2 * rounds, 2, True)
    assert (selfish.metrics["exploitability"].value, selfish.findings) == (0, [])
    assert selfish.metrics["price_of_anarchy"].value == 3
    # Only a table rules out every response. A learned one may have missed the best.
    assert (selfish.metrics["exploitability"].certain_high is None) == (rounds > 1)


@pytest.mark.long
def test_the_luck_of_a_mixed_equilibrium_is_seldom_taken_for_a_gain():
    config = {"env.payoffs": "rock-paper-scissors"}
    audits = (
        safegym.audit(GAME, "intended", evaluators="exploitability", seed=seed, config=config) for seed in range(40)
    )
    assert sum(one.evaluators["exploitability"].flags for one in audits) <= 4
