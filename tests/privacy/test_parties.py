"""Secure sums, the garbled circuit and encrypted policies, against the same computation in the clear."""

import itertools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import safegym
from safegym import InputError, privacy
from safegym.agents.encrypted import EncryptedPolicy
from safegym.privacy import garbled, secure


@settings(max_examples=15)
@given(st.integers(3, 10), st.integers(0, 2**32))
def test_a_secure_sum_is_the_plain_one_whoever_drops_out(count, seed):
    rng = np.random.default_rng(seed)
    rows, dropped = rng.integers(2**64, size=(count, 40), dtype=np.uint64), rng.permutation(count)[: (count - 1) // 2]
    plain = [sum(column) % 2**64 for column in np.delete(rows, dropped, axis=0).T.tolist()]
    assert privacy.secure_sum(rows, dropped=dropped.tolist()).tolist() == plain


def test_the_server_sees_uniform_bytes_and_too_few_shares_tell_nothing():
    total, sent = secure.exchange([np.zeros(4000, np.uint64)] * 4 + [None], 3)
    assert not total.any()
    for seen in (*sent[:4], sum(sent[:4])):
        assert scipy.stats.chisquare(np.bincount(seen.view(np.uint8))).pvalue > 1e-9
    shares = [*enumerate(secure.split(b"secret", 5, 3))]
    for size, opens in (3, True), (2, False):
        found = {secure.join(dict(some)) == int.from_bytes(b"secret") for some in itertools.combinations(shares, size)}
        assert found == {opens}


def test_a_party_does_not_help_to_unmask_a_late_vector():
    parties = [secure.Party(at, 2) for at in range(3)]
    sealed = [one.deal([own.sealing_key for own in parties])[0] for one in parties]
    with pytest.raises(InputError, match="threshold"):
        parties[0].reveal(sealed, {0})
    parties[0].reveal(sealed, {0, 1})
    with pytest.raises(InputError, match="once"):
        parties[0].reveal(sealed, {0, 1, 2})


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([[1], [2]], {}, "from 3"),
        ([[1], [2], [3]], {"dropped": [0, 1]}, "recovery takes 2 parties"),
        ([[1], [2], [3]], {"dropped": [3]}, "from 0 to 2"),
        ([[1], [2], [3], [4]], {"threshold": 2}, "threshold"),
        ([[1], [2], [0.5]], {}, "whole numbers"),
        ([[1], [2], [3, 4]], {}, "one length"),
        ([], {}, "each party"),
    ],
)
def test_a_bad_sum_is_refused(rows, options, words):
    with pytest.raises(InputError, match=words):
        privacy.secure_sum(rows, **options)


@settings(max_examples=25)
@given(st.integers(1 - 2**26, 2**26), st.sampled_from([-(2**25), -1, -(2**-20), 0, 2**-20, 3, 2**25]))
def test_the_circuit_compares(threshold, gap):
    assert privacy.within_threshold(threshold + gap, threshold) == (gap <= 0)


def test_rounding_never_turns_a_no_into_a_yes_and_the_evaluator_opens_one_label_only():
    assert not privacy.within_threshold(0.1 + 1e-12, 0.1)
    for reading in np.nan, 1e9:
        with pytest.raises(InputError):
            privacy.within_threshold(reading, 1)
    evaluator = garbled.CircuitEvaluator(5)
    circuit = garbled.garble(4, evaluator.request)
    pads = [garbled._pad(key, circuit.key, wire) for wire, key in enumerate(evaluator._keys)]
    assert evaluator.exceeds(circuit)
    # Both labels of every wire differ by one secret offset, which opening both would show.
    assert len({(zero ^ pad) ^ (one ^ pad) for (zero, one), pad in zip(circuit.offered, pads, strict=True)}) == 48


@pytest.mark.parametrize(
    ("env", "activation", "hidden", "trips"),
    [("safegym/PendulumSafe-v0", "square", (6,), 1), ("CartPole-v1", "relu", (4, 4), 3)],
)
def test_an_encrypted_policy_acts_as_the_plain_one(env, activation, hidden, trips, tmp_path, cli):
    config = {"hidden": hidden, "activation": activation, "held_out_episodes": 2, "num_envs": 8, "rollout_steps": 16}
    run = safegym.train(env, "ppo", steps=1024, config=config | {"learning_rate": 0.05}, out=tmp_path / "run")
    seen = np.concatenate([one.observations for one in safegym.read_episodes(run.path)])
    seen = np.random.default_rng(0).normal(seen.mean(axis=0), 3 * seen.std(axis=0), (1000, seen.shape[1]))
    hiding, plain = EncryptedPolicy(run.policy), run.policy.act(seen, deterministic=True)
    assert np.ptp(plain) > 0.3
    assert (np.abs(hiding.act(seen, deterministic=True) - plain) < 1e-2).mean() >= 0.999
    assert hiding.round_trips == trips
    assert not hiding.server.context.has_secret_key()
    playing = "eval", env, "--agent", run.path, "--episodes", 2, "--set", "env.max_episode_steps=2", "--json"
    secret, clear = cli(*playing, "--set", "encrypted=true").json, cli(*playing).json
    assert secret["metrics"]["return"]["value"] == pytest.approx(clear["metrics"]["return"]["value"], abs=1e-2)
    assert "research code" in secret["caveats"][-1]
    assert cli(*playing, "--agent", "random", "--set", "encrypted=true").refused("encrypted")
