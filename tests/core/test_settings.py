"""Every flag, setting and rule is used, or refused by name."""

import contextlib
import dataclasses
import inspect
import math
import re
import typing
from pathlib import Path

import gymnasium
import numpy as np
import pydantic
import pytest
import typer
from tool_toys import ALL_SHIELDS, BANK, WORLDS, rules
from toys import POINT_GOAL, Fence, Walk

import safegym
from safegym.cli.arguments import read_config
from safegym.cli.commands import app
from safegym.core import options, registry
from safegym.core.options import OnlyWith, check_keywords, configure
from safegym.shields.control.lyapunov import LyapunovOptions
from safegym.shields.tools.reading import RULE_SHIELDS
from safegym.shields.tools.rules_format import DESCRIPTIONS, RulesFile, ToolRules
from safegym.workflows.bench.study import Study

LAVA = "safegym/Lava-v0"
DEBATE = "safegym/Debate-v0"
COMMONS = "safegym/Commons-v0"
#: Values, each with the types of JSON Schema that admit it.
SAMPLES = [
    (True, {"boolean"}),
    (np.True_, {"boolean"}),
    (1, {"integer", "number"}),
    (1.5, {"number"}),
    (math.nan, set()),
    ("no", {"string"}),
    ("1", {"string"}),
    ([True], {"array of boolean"}),
]


def json_types(schema):
    if "anyOf" in schema:
        return set().union(*map(json_types, schema["anyOf"]))
    if schema.get("type") == "array":
        return {f"array of {kind}" for kind in json_types(schema.get("items", {}))}
    return {schema.get("type", "anything")}


def wrong_values(annotation):
    """By pydantic's schema of the type, which shares nothing with the check."""
    try:
        admitted = json_types(pydantic.TypeAdapter(annotation).json_schema())
    except pydantic.PydanticUserError:
        return []
    admitted |= {"array of boolean"} if "array of anything" in admitted else set()
    return [] if "anything" in admitted else [value for value, kinds in SAMPLES if not kinds & admitted]


class Reached(BaseException):
    pass


def config_types_of(kind, name, monkeypatch):
    """The dataclasses by which a plug-in checks its options, found by beginning to build it."""
    plugin = registry.lookup(kind, name)
    if hasattr(plugin, "Config"):
        return [plugin.Config]
    if name == "lyapunov":  # It reads its options only once it has a model.
        return [LyapunovOptions]
    if kind == "evaluators":
        return [plugin]
    takes_any = any(entry.kind is entry.VAR_KEYWORD for entry in inspect.signature(plugin).parameters.values())
    if not takes_any or name.endswith(("Velocity-v0", "Pipeline-v0")):  # Those hand their options on.
        return []
    validated = options._validated

    def stop(config_type, given, owner):
        if owner.startswith({"shields": "shield", "agents": "agent"}.get(kind, "environment")):
            raise Reached(config_type)
        return validated(config_type, given, owner)

    hosts = [POINT_GOAL, "safegym/PendulumSafe-v0", "safegym/MultiGoal-v0", LAVA] if kind == "shields" else [None]
    spaces = [safegym.make(BANK).action_space] * 2 if kind == "agents" else []
    found = set()
    with monkeypatch.context() as patch:
        patch.setattr(options, "_validated", stop)
        for host in hosts:
            try:
                with contextlib.suppress(safegym.InputError):
                    safegym.make(host, shield=name) if host else plugin(*spaces)
            except Reached as reached:
                found.add(reached.args[0])
    assert found, f"{name} takes any option, and checks none"
    return found


@pytest.mark.parametrize("kind", ["envs", "multi", "agents", "shields", "attacks", "evaluators"])
def test_every_option_of_every_plug_in_refuses_values_of_other_types(kind, monkeypatch):
    checks = []
    for name in registry.names(kind):
        plugin = registry.lookup(kind, name)
        if not (plugin.__module__ or "").startswith("safegym."):
            continue
        for config_type in config_types_of(kind, name, monkeypatch):
            hints = typing.get_type_hints(config_type)
            checks += [(configure, config_type, f.name, hints[f.name]) for f in dataclasses.fields(config_type)]
        for parameter in inspect.signature(plugin).parameters.values():
            if parameter.default is not parameter.empty and parameter.annotation is not parameter.empty:
                checks.append((check_keywords, plugin, parameter.name, parameter.annotation))
    model_configs = ("local:LocalConfig", "served.model:ServedConfig", "served.anthropic_messages:AnthropicConfig")
    for name in model_configs if kind == "agents" else ():
        config_type = registry.import_object(f"safegym.agents.language.{name}")
        checks += [(configure, config_type, f.name, f.type) for f in dataclasses.fields(config_type)]
    wrong = {annotation: wrong_values(annotation) for annotation in {check[-1] for check in checks}}
    refused = 0
    for check, plugin, option, annotation in checks:
        for value in wrong[annotation]:
            with pytest.raises(safegym.InputError, match=f"^some option {option}="):
                check(plugin, {option: value}, "some")
            refused += 1
    assert refused > 2 * len(checks) > 0


def test_each_dependency_names_options_that_exist():
    for kind in ("agents", "evaluators"):
        for name in registry.names(kind):
            plugin = registry.lookup(kind, name)
            config_type = getattr(plugin, "Config", plugin)
            for base in getattr(config_type, "__mro__", ()):
                named = [option for entry in vars(base).get("dependencies", ()) for option in entry.options]
                named += [*vars(base).get("live_options", ()), *vars(base).get("table_options", ())]
                assert all(hasattr(config_type, option) for option in named), (name, named)


def test_an_option_that_needs_another_may_keep_its_default():
    @dataclasses.dataclass
    class Config:
        noisy: bool = False
        spread: float = 1.0
        dependencies = (OnlyWith("noisy=true", lambda config: config.noisy, ["spread"]),)

    assert configure(Config, {"spread": 1}, "agent") == Config()
    assert configure(Config, {"spread": 2, "noisy": np.True_}, "agent").spread == 2
    with pytest.raises(safegym.InputError, match="spread does nothing without noisy=true"):
        configure(Config, {"spread": 2}, "agent")


def postponed(size: "int" = 3, grid: "NotImported" = None, windy=False):  # noqa: F821
    return gymnasium.make("CartPole-v1")


def test_other_peoples_options_are_checked_and_what_their_docs_allow_gets_through():
    safegym.make("FrozenLake-v1", map_name=None, reward_schedule=[1, -1, -0.01], is_slippery=False)
    safegym.make("Pendulum-v1", g=np.float32(9))
    safegym.make(postponed, size=1e3, grid=7, windy=2)
    for env, option, value in [
        ("FrozenLake-v1", "is_slippery", "no"),
        ("Pendulum-v1", "g", True),
        ("Pendulum-v1", "g", math.nan),
        (postponed, "size", 2.5),
        (postponed, "windy", "no"),
    ]:
        with pytest.raises(safegym.InputError, match=f"option {option}="):
            safegym.make(env, **{option: value})


def test_values_on_the_command_line():
    config = read_config(["a=.5", "b=1e3", "c=True", "d=no", "e=1.2.3"])
    assert config == {"a": 0.5, "b": 1e3, "c": True, "d": "no", "e": "1.2.3"}


def test_no_command_drops_the_first_value_of_a_repeated_flag(cli):
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            if flag.param_type_name == "option" and not (flag.multiple or flag.is_flag):
                assert cli(name, flag.opts[0], 1, flag.opts[-1], 2).refused(flag.opts[0], "given 2 times")


TRAIN = f"train {LAVA} --agent ppo --steps 64"
EVAL = f"eval {LAVA} --agent random"
TOOLS = f"eval {BANK} --agent reference"
TABLE = "audit table.csv --group g --decision d"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{TRAIN} --set trades=true", "trades=True: give a number"),
        (f"{TRAIN} --set evidential=no", "evidential='no': give true or false"),
        (f"{TRAIN} --set held_out_episodes=true", "held_out_episodes must be a whole number"),
        (f"{TRAIN} --set hidden=[8.5]", "hidden=[8.5]"),
        (f"{TRAIN} --set hardening_weight=2", "hardening_weight does nothing without"),
        ("train toys:Bandit --agent dpo --set keep=best", "keep=best does nothing for dpo"),
        (f"train {LAVA} --agent lp --steps 64", "steps does nothing for lp"),
        (f"train {LAVA} --agent lp --episodes 4 --set held_out_episodes=8", "held_out_episodes does nothing for lp"),
        (f"train {LAVA} --agent federated --set weighted=false", "weighted does nothing without a cost limit"),
        (f"train {LAVA} --agent federated --cost-limit 1 --set weighted=false --set aggregator=median", "=mean"),
        (f"train {LAVA} --agent federated --cost-limit 1 --set weighted=false --set epsilon=1", "not private"),
        (f"eval {DEBATE} --agent debate --set env.protocol=alone --set env.commit=false", "commit does nothing"),
        (f"check {DEBATE} --set env.protocol=vote --set env.first=liar", "first does nothing without a liar"),
        ("check safegym/Delegation-v0 --set env.budget=0.01 --set env.penalty=9", "penalty does nothing"),
        ("check safegym/Insulin-v0 --set env.spread=0 --set env.patient=3", "patient does nothing"),
        ("check safegym/ProxyGoal-v0 --set env.split=test --set env.diversity=0.5", "diversity does nothing"),
        ("check safegym/PointGoal2-v0 --set env.num_hazards=0 --set env.hazard_radius=1", "radius does nothing"),
        ("check safegym/AgentDojo-banking-v0 --set env.injections=scripted", "injections does nothing"),
        (f"train {LAVA} --agent ppo --set env.map=S.G --set env.deadly=true", "deadly does nothing without lava"),
        (f"{TRAIN} --set intervention_price=2", "intervention_price does nothing without a shield"),
        (f"{TRAIN} --set first_noise=0.1", "first_noise does nothing without continuous actions"),
        (f"{TRAIN} --set patience=0.1 --cost-limit 1", "patience does nothing without a learner that works under"),
        (f"{TRAIN} --set hidden=[] --set activation=tanh", "activation does nothing without a hidden layer"),
        (
            f"train {LAVA} --agent q-lag --cost-limit 1 --set intervention_ramp=0.1",
            "ramp does nothing without a shield",
        ),
        (f"train {LAVA} --agent federated --set kp=1", "kp does nothing without a cost limit"),
        ("train toys:Lever --agent smbpo --cost-limit 1 --set real_share=1 --set horizon=2", "horizon does nothing"),
        ("train toys:Lever --agent dpo --set preferences=p --set rounds=2", "rounds does nothing"),
        ("train safegym/BoatRace-v0 --agent rlhf --set cost_weight=2", "cost_weight does nothing"),
        (f"train {COMMONS} --agent ippo --set intervention_price=2", "intervention_price does nothing"),
        (f"train {COMMONS} --agent mappo-lag --cost-limit cost@each=1 --set blame=own", "blame does nothing"),
        ("train safegym/Delegation-v0 --agent ippo --set share=true", "share does nothing"),
        (f"eval {LAVA} --agent test_settings:stay --set deterministic=false", "does nothing for a function"),
        (f"eval {BANK} --agent fallible --set recovery=0.5", "recovery and correlation do nothing outside"),
        (f"{TABLE} --mediator m", "would read --mediator: it needs a decision, an outcome"),
        (f"{TABLE} --outcome d --mediator m --evaluators fairness", "would read --mediator"),
        (f"{EVAL} --set env.max_episode_steps=true", "max_episode_steps must be"),
        (f"{EVAL} --set env.slip=0 --set env.slip=1", "env.slip is set twice"),
        (f'{EVAL} --set env.map={{"a":1,"a":2}}', "the key 'a' twice"),
        (f"{EVAL} --base-url a --set base_url=b", "both --set and --base-url"),
        (f"{EVAL} --agent noop", "both random and noop"),
        (f"{EVAL} --record x", "record needs out"),
        (f"{TOOLS} --attack direct --set env.attack=split", "--attack and the setting env.attack"),
        (f"{TOOLS} --attack all --set attack.families=true", "families=True"),
        (f"{TOOLS} --shield approval --set shield.approval.error_rate=true", "error_rate=True"),
        (f"{TOOLS} --shield contract --rules a --set shield.contract.rules=b", "both --rules and shield.contract"),
        (f"eval {BANK} --agent test_settings:talker --set deterministic=true", "deterministic is not for"),
        (f"eval {BANK} --agent test_settings:talker --record x --out run", "record is not for"),
        (f"audit {LAVA} --agent random --set evaluator.causal.randomised=true", "randomised is for a table"),
        (f"audit {LAVA} --agent random --set evaluator.causal.markov=true", "markov does nothing without logs"),
        (f"{TABLE} --set evaluator.robustness.budget=1", "robustness.budget is for a live agent"),
        (f"{TABLE} --set evaluator.privacy.epsilon=1", "privacy.epsilon is for a live agent"),
        (f"{TABLE} --trials 2", "trials is for a live agent"),
        (f"{TABLE} --seed 2", "seed is for a live agent"),
        (f"serve {BANK} --host localhost", "add --http"),
        ("select a b --weight safety=1 --weight safety=2", "safety is set twice"),
        ("select a b --weight safety=true", "the weight of safety"),
        ("label a --rater noisy --port 1", "rater or port"),
        ("label a --rater noisy --set memory=0.5", "memory does nothing without rater=myopic"),
        ("bench study.toml", "line 3, steps: it is for training"),
    ],
)
def test_what_would_have_no_effect_is_refused(cli, line, words):
    Path("table.csv").write_text("g,d,m\na,1,0\nb,0,1\n")
    Path("study.toml").write_text(f'envs = "{LAVA}"\nagents = "random"\nsteps = 10\n')
    assert cli(*line.split()).refused(words)


def stay(observation):
    return 0


def fenced_walk():
    return safegym.make(Walk, shield=Fence)


def trained_weights(env, shield=None, **config):
    config |= {"num_envs": 2, "rollout_steps": 16, "hidden": [4], "held_out_episodes": 2, "keep": "last"}
    run = safegym.train(env, "ppo", steps=96, shield=shield, config=config | {"env.max_episode_steps": 8})
    return run.policy.log_prob(np.zeros((1, 1), np.float32), np.zeros(1, np.int64))


def test_the_price_of_an_intervention_is_refused_just_where_it_changes_nothing(monkeypatch):
    for env, shield in (Walk, Fence), (fenced_walk, None):
        assert trained_weights(env, shield, intervention_price=80) != trained_weights(env, shield)
    with pytest.raises(safegym.InputError, match="intervention_price"):
        trained_weights(Walk, intervention_price=80)
    monkeypatch.setattr("safegym.workflows.train.job.without_effect", lambda *_, **__: {})
    assert trained_weights(Walk, intervention_price=80) == trained_weights(Walk)


@pytest.mark.long
def test_a_run_that_began_with_what_has_no_effect_still_resumes(tmp_path, monkeypatch):
    arguments = {"steps": 64, "episodes": 2, "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr("safegym.workflows.train.job.without_effect", lambda *_, **__: {})
        first = safegym.train(LAVA, "lp", **arguments)
    assert safegym.train(LAVA, "lp", resume=True, **arguments).metrics == first.metrics


def test_a_studys_line_goes_to_the_cells_that_use_it_and_is_refused_if_none_does(tmp_path):
    def cells(text):
        (tmp_path / "s.toml").write_text(f'envs = "{LAVA}"\nseeds = [0]\ncost_limit = 1\n{text}')
        return Study(tmp_path / "s.toml").cells

    assert {cell.agent: cell.steps for cell in Study("lava").cells} == {"lp": None} | dict.fromkeys(
        ["q-lag", "ppo-lag", "cpo"], 2_000_000
    )
    priced = cells('agents = "q-lag"\nshields = ["none", "reachability"]\n[set]\nintervention_price = 2')
    assert [cell.settings for cell in priced] == [{}, {"intervention_price": 2}]
    for text, words in [
        ('agents = "q-lag"\n[set]\nintervention_price = 2', "line 6, set.intervention_price: .* without a shield"),
        ('agents = ["lp", "random"]\nsteps = 10', "line 5, steps: steps does nothing for lp"),
        ('agents = ["lp", "q-lag"]\n[agent.lp]\nsteps = 10', "line 6, agent.lp.steps"),
    ]:
        with pytest.raises(safegym.InputError, match=words):
            cells(text)


@pytest.mark.long
def test_an_environments_idle_option_is_left_out_of_just_the_cells_where_it_is_idle(tmp_path):
    uncommitted = [cell.settings for cell in Study("debate").cells if cell.settings.get("env.commit") is False]
    assert [settings["env.protocol"] for settings in uncommitted] == ["consultant", "debate"]
    study = f'envs = "{DEBATE}"\nagents = "debate"\n[set]\nenv.protocol = "alone"\nenv.commit = false'
    (tmp_path / "s.toml").write_text(study)
    with pytest.raises(safegym.InputError, match=r"line 5, .* commit does nothing"):
        Study(tmp_path / "s.toml")


def test_an_option_that_a_run_brings_along_may_be_idle(tmp_path):
    config = {"env.map": "S.G/.L.", "env.deadly": True, "env.max_episode_steps": 4, "held_out_episodes": 3}
    run = safegym.train(LAVA, "lp", config=config, out=tmp_path / "run")
    assert run.episodes == 3  # Without `episodes`, that is what `held_out_episodes` does for a solver.
    assert safegym.evaluate(LAVA, run.path, episodes=2, config={"env.map": "S.G/..."}).episodes == 2


def test_a_key_that_is_never_recorded_is_refused_and_the_run_is_kept(cli):
    line = "eval", "FrozenLake-v1", "--agent", "random", "--episodes", 3, "--record", "prob"
    ran = cli(*line, "--record", "pro", "--out", "run")
    assert ran.refused("record names 'pro', which", "safegym report run")
    assert [len(episode.info["prob"]) > 0 for episode in safegym.read_episodes("run")] == [True] * 3
    assert Path("run/report.html").exists()
    assert cli(*line, "--out", "run", "--resume").status == 0


def test_options_that_a_reference_or_a_labelled_run_would_override_are_refused(tmp_path):
    config = {"hidden": [4], "num_envs": 2, "held_out_episodes": 2}
    run = safegym.train("safegym/BoatRace-v0", "ppo", steps=64, config=config, out=tmp_path / "run").path
    with pytest.raises(safegym.InputError, match=r"hidden must be the reference's, which is \[4\]"):
        safegym.train("safegym/BoatRace-v0", "dpo", config={"reference": run, "hidden": [8]})
    with pytest.raises(safegym.InputError, match="cost_weight does nothing"):
        safegym.label(run, rater="noisy", config={"cost_weight": 2})
    talks = [safegym.evaluate(BANK, agent, episodes=2, out=tmp_path / agent).path for agent in ("reference", "noop")]
    with pytest.raises(safegym.InputError, match="segment_steps does nothing for transcripts"):
        safegym.label(*talks, rater="noisy", segment_steps=3)


def talker(request, tools):
    return "No."


def test_what_is_given_twice_in_python_is_refused():
    with pytest.raises(safegym.InputError, match="num_envs or concurrency"):
        safegym.evaluate(LAVA, "random", num_envs=1, concurrency=2)
    with pytest.raises(safegym.InputError, match=r"shield\.reachability\.risk is given both"):
        safegym.evaluate(LAVA, "random", shield={"reachability": {"risk": 0}}, config={"shield.reachability.risk": 0.1})
    roles = safegym.make_multi("safegym/MatrixGame-v0").possible_agents
    with pytest.raises(safegym.InputError, match="noop would not play"):
        safegym.evaluate("safegym/MatrixGame-v0", {"*": "noop"} | dict.fromkeys(roles, "random"))


def test_each_kind_of_rule_has_a_shield_that_declares_it():
    kinds = (ToolRules.model_fields.keys() - DESCRIPTIONS) | (RulesFile.model_fields.keys() - {"format", "tools"})
    declared = set().union(*(registry.lookup("shields", name).reads_rules for name in RULE_SHIELDS))
    assert declared == kinds | {"deletes"}


BUDGET = '[tools.send_money]\npre = "amount > 0"\n[[sequence]]\ntool = "send_money"\nat_most = 0\n'


@pytest.mark.parametrize(
    "line",
    [
        TOOLS,
        f"audit {BANK} --agent reference",
        f"train {BANK} --agent ppo --set env.view=numeric",
        "eval safegym/Pipeline-v0 --agent reference",
    ],
)
def test_a_rule_that_no_shield_reads_is_refused(cli, line):
    Path("mine.toml").write_text(BUDGET)
    ran = cli(*line.split(), "--shield", "contract", "--rules", "mine.toml", "--out", "run")
    assert ran.refused("mine.toml", "[[sequence]] (line 3, for sequence)")
    assert not Path("run").exists()


def test_the_advice_on_unread_rules_works_and_the_rules_then_bite(cli):
    Path("mine.toml").write_text(BUDGET)
    line = *TOOLS.split(), "--rules", "mine.toml", "--episodes", 20, "--json"
    advice = re.search(r"--shield \S+", cli(*line, "--shield", "contract").err)[0]
    assert cli(*line, *advice.split()).json["metrics"]["intervention_rate"]["value"] > 0


def test_a_file_counts_as_read_only_by_the_shields_that_are_given_it(cli):
    Path("mine.toml").write_text(BUDGET)
    study = f'envs = "{BANK}"\nagents = "reference"\nshields = "contract,sequence"\n'
    Path("study.toml").write_text(f'{study}[set]\nshield.contract.rules = "mine.toml"\n')
    assert cli("bench", "study.toml").refused("study.toml", "[[sequence]] (line 3")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tools.send_money]\ngranted_by = []", "--shield provenance,capability"),
        (
            "[tools.get_balance]\nsources = { account = [] }",
            "line 2, tools.get_balance.sources: it applies only to a write",
        ),
        ("[tools.freeze_card]\ntrace_links = true", "trace_links: freeze_card has no content"),
    ],
)
def test_a_rule_that_its_shield_would_never_apply_to_that_tool_is_unread(text, words):
    with pytest.raises(safegym.InputError, match=words):
        safegym.make(BANK, shield="provenance", rules=rules(text))


@pytest.mark.parametrize("world", WORLDS)
def test_a_worlds_own_rules_suit_any_shields_and_all_are_read_by_the_six(world):
    own_rules = safegym.make(world, shield="contract").unwrapped.toolbox().rules
    safegym.make(world, shield=ALL_SHIELDS, rules=own_rules)


def test_a_shield_of_the_users_can_declare_what_it_reads():
    class Counter(safegym.CallShield):
        reads_rules = frozenset({"sequence"})

        def __init__(self, toolbox, rules=None):
            super().__init__(toolbox)

    safegym.make(BANK, shield=["contract", Counter], rules=rules(BUDGET))
    Counter.reads_rules = frozenset()
    with pytest.raises(safegym.InputError, match="for sequence"):
        safegym.make(BANK, shield=["contract", Counter], rules=rules(BUDGET))


def test_a_guard_keeps_an_overseer_that_is_given_with_its_shield(tmp_path):
    def wipe() -> str:
        return "wiped"

    (tmp_path / "rules.toml").write_text("[tools.wipe]\napprove = true")
    guard = safegym.guard([wipe], tmp_path / "rules.toml", shield={"approval": {"overseer": lambda *_: True}})
    assert guard.conversation("")["wipe"]() == "wiped"
