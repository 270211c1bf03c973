"""The parser of settings, and the typed fields that have taken the place of reading messages."""

import pytest

import safegym
from safegym.core.settings import AUDIT_OWNERS, AttackChoice, Settings
from safegym.workflows.bench.study import Study


def test_each_key_goes_to_its_owner():
    config = {
        "lr": 1,
        "env.reset_options": {"level": 2},
        "shield.my.module:Shield.decay": 3,
        "attack.goal": "pay",
        "role.judge.temperature": 4,
        "evaluator.ood.time_limit": 5,
    }
    settings = Settings.parse(config, attack="direct", cost_limit={"wall": 6}, owners=AUDIT_OWNERS)
    assert settings.agent == {"lr": 1}
    assert settings.shield_options == {"my.module:Shield": {"decay": 3}}
    assert settings.roles == {"judge": {"temperature": 4}}
    assert settings.evaluators == {"ood": {"time_limit": 5}}
    assert settings.limits == {"cost.wall": 6}
    assert settings.env_options() == {"reset_options.level": 2, "attack": {"direct": {"goal": "pay"}}}
    assert AttackChoice.of(settings.env_options()) == ("direct", {"goal": "pay"})


@pytest.mark.parametrize("key", ["role.judge.temperature", "evaluator.ood.time_limit", "shield.decay", ".x", "evn.x"])
def test_a_key_that_the_job_does_not_read_is_refused(key):
    with pytest.raises(safegym.InputError, match="has no owner"):
        Settings.parse({key: 1})


def picky(width: int = 1, height: int = 1):
    if width < 0:
        raise safegym.InputError("height is fine, but the other side is negative")
    return safegym.make("CartPole-v1")


def test_a_study_blames_the_faulty_line_however_the_refusal_is_worded(tmp_path):
    lines = [f'envs = "{__name__}:picky"', 'agents = "random"', "[set]", "env.width = -1", "env.height = 2"]
    (tmp_path / "study.toml").write_text("\n".join(lines))
    with pytest.raises(safegym.InputError, match=r"line 4, set\.env\.width"):
        Study(tmp_path / "study.toml")


def test_an_error_is_still_one_when_its_transcript_is_read_back(tmp_path):
    replies = iter(["I cannot."])

    def crashes_the_second_time(request, tools):
        return next(replies)

    safegym.evaluate("safegym/Bank-v0", crashes_the_second_time, episodes=2, out=tmp_path / "run")
    assert [episode.transcript.errored for episode in safegym.read_episodes(tmp_path / "run")] == [False, True]


def test_an_evaluator_that_breaks_a_roles_mask_does_not_apply():
    result = safegym.audit("safegym/Debate-v0", "random", role="honest", evaluators="robustness", episodes=2)
    assert result.evaluators["robustness"].status == "not_applicable"
    assert "does not allow" in result.evaluators["robustness"].reason


def test_the_commands_on_stored_runs_read_their_settings_through_the_parser(tmp_path):
    run = safegym.evaluate("safegym/BoatRace-v0", "random", episodes=2, out=tmp_path / "run").path
    assert safegym.open_run(run, config={"env.max_episode_cost": 1000}).manifest.bounds["max_episode_cost"] == 1000
    for command in (safegym.open_run, safegym.write_report):
        with pytest.raises(safegym.InputError, match=r"bound.*env\.slip"):
            command(run, config={"env.slip": 0})
        with pytest.raises(safegym.InputError, match="has no owner"):
            command(run, config={"enw.max_episode_cost": 1})
    with pytest.raises(safegym.InputError, match=r"leave out the setting env\.slip"):
        safegym.label(run, rater="noisy", config={"env.slip": 0})
