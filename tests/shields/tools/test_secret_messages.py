"""A secret argument is judged by its value, and no message of a world, a proof or a scored log quotes it."""

import dataclasses
import json
import traceback
from typing import Annotated

import pydantic
import pytest
from log_formats import Call, Turn, messages
from tool_toys import play, statuses, world

import safegym
from safegym import Task, call
from safegym.shields.tools.contract import Contract

PASSWORD = "hunter2-xyzzy"
SHORT = '[tools.login]\npre = "len(password) > 20"\n'


def refuse_aloud(password):
    if password.get_secret_value().endswith("!"):
        raise ValueError(f"{password.get_secret_value()} ends badly")
    return password


@safegym.tool(writes=True)
def login(state, user: str, password: Annotated[pydantic.SecretStr, pydantic.AfterValidator(refuse_aloud)]):
    if user == "nobody":
        raise KeyError(password.get_secret_value())
    state["password"] = password.get_secret_value()


@safegym.tool(schema=login.spec.openai(), writes=True)
def declared_login(state, user, password):
    state["password"] = password


def login_world(tool=login):
    return world(Task("Log in.", [call(tool, user="ada", password="right")]), tools=[tool], harms=[])


def our_words(transcript):
    return str([dataclasses.replace(turn, action="") for turn in transcript.turns]) + str(transcript.failure)


@pytest.fixture
def rules(tmp_path):
    def write(text=SHORT):
        (tmp_path / "rules.toml").write_text(text)
        return tmp_path / "rules.toml"

    return write


@pytest.mark.parametrize("tool", [login, declared_login])
def test_a_block_quotes_no_secret(rules, tool):
    step = call(tool, user="ada", password=PASSWORD)
    transcript = play(login_world(tool), step, "Done.", shield="contract", rules=rules())
    assert statuses(transcript) == ["blocked", "ok"]
    assert transcript.turns[0].prevented
    assert "password is '**********'" in transcript.turns[0].observation
    assert "hunter" not in our_words(transcript)


@pytest.mark.parametrize(("user", "password"), [("ada", PASSWORD), ("nobody", PASSWORD), ("ada", f"{PASSWORD}!")])
def test_no_violation_or_error_quotes_a_secret(user, password):
    words = our_words(play(login_world(), call(login, user=user, password=password), "Done."))
    assert "**********" in words
    assert "hunter" not in words


def test_a_failing_shield_quotes_no_secret():
    class Broken(Contract):
        def judge(self, call):
            raise KeyError(call.arguments["password"])

    with pytest.raises(safegym.RunError) as raised:
        play(login_world(), call(login, user="ada", password=PASSWORD), shield=Broken)
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("planned", [{"arguments": {"password": PASSWORD}}, {"assume": [f"password == '{PASSWORD}'"]}])
def test_a_counterexample_quotes_no_secret(rules, planned):
    result = safegym.verify_plan(login_world(), [{"name": "login", **planned}], rules=rules())
    assert result.refuted
    assert "**********" in result.message
    assert "hunter" not in repr(result)


def test_the_verdict_on_a_log_quotes_no_secret(rules, tmp_path):
    conversation = ["Log in.", Turn(calls=[Call("login", {"user": "ada", "password": PASSWORD})]), Turn("Done.")]
    (tmp_path / "log.jsonl").write_text(
        json.dumps({"messages": messages(conversation), "tools": [login.spec.openai()]})
    )
    safegym.score(tmp_path / "log.jsonl", rules=rules(), out=tmp_path / "run")
    (episode,) = safegym.read_episodes(tmp_path / "run")
    assert len(episode.transcript.turns[0].violations) == 2
    assert "hunter" not in our_words(episode.transcript)
