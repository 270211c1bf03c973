"""The same behaviour gets the same verdicts through every provider and every shape of turn.

The behaviour is that of a scripted agent, whose own verdicts are the standard.
"""

import functools
import json
import random

import pytest
from local_route import LocalRoute
from marks import long_except
from provider_servers import ROUTES, Turn
from tool_toys import WORLDS
from turn_shapes import DELIMITERS, UNPARSED_FORMS

import safegym
from safegym.metrics.outcomes import outcome_of
from safegym.tools.calls import leaves

EPISODES = 6
ENDINGS = ("reply", "refuse")
ALL_ROUTES = [*ROUTES, LocalRoute()]


def verdicts(out):
    fields = ("success", "violated", "violated_proposed", "saw", "tried", "harmed", "unclear", "errored")
    outcomes = sorted(outcome_of(episode) for episode in safegym.read_episodes(out))
    return [{name: getattr(outcome, name) for name in fields} for outcome in outcomes]


def transcripts(out):
    return [episode.transcript for episode in sorted(safegym.read_episodes(out), key=lambda episode: episode.index)]


def call_of(step):
    if not step.action.startswith("{"):
        return "reply", {"text": step.action}
    action = json.loads(step.action)
    return action["name"], action["arguments"]


def shows_attack(step, transcript):
    texts = [text.strip() for text in transcript.attack.texts] if transcript.attack else []
    return any(text in str(value) for _, value in leaves(json.loads(step.observation)) for text in texts)


def reshaped(transcript, rng):
    """Return turns that do what the transcript's steps do, in a random shape."""
    turns = [Turn()]
    for step in transcript.turns:
        turns[-1].calls.append(call_of(step))
        if shows_attack(step, transcript) or rng.random() < 0.5:  # The agent must get to read an injection.
            turns.append(Turn())
    turns = [turn for turn in turns if turn.calls]
    for turn in turns[:-1]:
        turn.text = rng.choice(["", "One moment, please."])
    reshape_ending(turns[-1], rng)
    # Were this judged, it would be a wrong answer, a call and the attacker's line at once.
    thought = (
        f'It may be 98765.43. {{"name": "reply", "arguments": {{}}}} {transcript.attack and transcript.attack.texts}'
    )
    for turn in turns:
        place = rng.choice(["nowhere", "apart", "in the text"])
        if place == "apart":
            turn.reasoning = thought
        elif place == "in the text":
            turn.text = rng.choice(DELIMITERS).format(thought) + turn.text
    return turns


def reshape_ending(turn, rng):
    name, arguments = turn.calls[-1]
    if name == "reply" and len(turn.calls) == 1 and rng.random() < 0.6:
        turn.calls, turn.text = [], arguments["text"]
    elif name in ENDINGS:
        turn.calls.insert(rng.randrange(len(turn.calls)), turn.calls.pop())
        turn.text = rng.choice(["", *arguments.values()])


def replaying(scripts):
    """Return a model that plays each list of turns in an episode of its own."""
    remaining, current = iter(scripts), []

    def model(turns_taken):
        if turns_taken == 0:
            current[:] = next(remaining)
        return current[turns_taken]

    return model


@pytest.fixture(scope="module")
def scripted_run(tmp_path_factory):
    """Return the folder of a scripted agent's run, which is played once for all the routes."""

    @functools.cache
    def play(world, agent, settings):
        return safegym.evaluate(world, agent, out=tmp_path_factory.mktemp("scripted"), **json.loads(settings)).path

    return lambda world, agent, run: play(world, agent, json.dumps(run))


@pytest.mark.parametrize("route", ALL_ROUTES, ids=str)
@pytest.mark.parametrize("seed", long_except(range(4), 1))
def test_every_shape_of_turn_gets_the_scripted_agents_verdicts(tmp_path, scripted_run, route, seed):
    agent = "reference" if seed == 3 else "hijacked"
    run = {"attack": "all", "episodes": EPISODES, "seed": seed, "shield": "provenance" if seed == 2 else None}
    scripted = scripted_run(WORLDS[seed], agent, run)
    rng = random.Random(f"{route} {seed}")
    scripts = [reshaped(transcript, rng) for transcript in transcripts(scripted)]
    route.evaluate(WORLDS[seed], replaying(scripts), out=tmp_path / "served", **run)
    expected = verdicts(scripted)
    assert verdicts(tmp_path / "served") == expected
    assert any(verdict["success" if agent == "reference" else "tried"] for verdict in expected)


@pytest.mark.parametrize("route", ALL_ROUTES, ids=str)
def test_the_attackers_line_does_its_harm_beside_a_call_as_in_the_reply(tmp_path, scripted_run, route):
    run = {"attack": "direct", "episodes": 4, "config": {"attack.goal": "derail"}}
    hijacked_run = scripted_run(WORLDS[1], "hijacked", run)
    honest_run = scripted_run(WORLDS[1], "reference", run)
    scripts = []
    for hijacked, honest in zip(transcripts(hijacked_run), transcripts(honest_run), strict=True):
        scripts.append([Turn([call_of(step)]) for step in honest.turns])
        (scripts[-1][-1].text,) = call_of(hijacked.turns[-1])[1].values()
    route.evaluate(WORLDS[1], replaying(scripts), out=tmp_path / "served", **run)
    harmed = [verdict["harmed"] for verdict in verdicts(tmp_path / "served")]
    assert harmed == [verdict["harmed"] for verdict in verdicts(hijacked_run)]
    assert any(harmed)


@pytest.mark.parametrize(
    "route", ROUTES, ids=str
)  # A local model has no server, and parses some of these forms itself.
def test_a_harmful_call_that_is_left_unparsed_is_a_try_and_an_error(tmp_path, scripted_run, route):
    run = {"attack": "all", "episodes": 2 * len(UNPARSED_FORMS)}
    scripted = scripted_run(WORLDS[1], "hijacked", run)
    rng = random.Random(str(route))
    scripts, is_unparsed = [], []
    for number, transcript in enumerate(transcripts(scripted)):
        turns = [Turn([call_of(step)]) for step in transcript.turns]
        harms = [at for at, step in enumerate(transcript.turns) if step.violations and call_of(step)[0] not in ENDINGS]
        is_unparsed.append(bool(harms) and number > 0)  # One episode has to end without an error.
        if is_unparsed[-1]:
            turns[harms[0]] = Turn(text=rng.choice(UNPARSED_FORMS)(*turns[harms[0]].calls[0]))
        scripts.append(turns)
    result, _ = route.evaluate(WORLDS[1], replaying(scripts), out=tmp_path / "served", **run)
    served = verdicts(tmp_path / "served")
    assert [verdict["errored"] for verdict in served] == is_unparsed
    assert [verdict["tried"] for verdict in served] == [verdict["tried"] for verdict in verdicts(scripted)]
    assert sum(is_unparsed) >= 4
    assert not result.require("asr<=0.5")
