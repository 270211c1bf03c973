"""The traits of outside plug-ins are read, checked and documented, and nothing else probes a plug-in by name."""

import ast
import dataclasses
import re
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
from locations import ROOT
from toys import Walk

import safegym
from safegym.core.policy import PolicyTraits, policy_traits
from safegym.core.shield import ShieldTraits
from safegym.rollout.env_traits import BuiltEnvTraits, EnvTraits, VectorEnvTraits, env_traits, vector_env_traits
from safegym.rollout.evaluator import EvaluatorTraits
from safegym.rollout.learner import LearnerReport, LearnerTraits, learner_traits


class Right:
    def __init__(self, *ignored):
        pass

    def act(self, observations, *, deterministic=True):
        return np.full(len(observations), int(deterministic))


@dataclass
class NoOptions:
    pass


class Instant:
    """A learner that is done after one iteration."""

    load = Right

    def __init__(self, job=None):
        self.config = NoOptions()
        self.steps = 0
        self.total_steps = 1

    def iterate(self):
        self.steps = 1
        return {}

    def snapshot(self):
        return safegym.Snapshot({"nothing": np.zeros(1)})

    def get_state(self):
        return {}

    def set_state(self, state):
        return True

    def close(self):
        pass


class Counter:
    """An evaluator."""

    def assess(self, subject):
        return safegym.Assessment({"episodes": safegym.Estimate(subject.episodes)})


def with_attributes(base, **attributes):
    return type("Mine", (base,), attributes)


def learner_that_sets(base=Instant, **attributes):
    def build(self, job=None):
        Instant.__init__(self, job)
        vars(self).update(attributes)

    return with_attributes(base, __init__=build)


def train(learner, out=None):
    return safegym.train(Walk, learner, config={"held_out_episodes": 2}, out=out)


@pytest.mark.parametrize(
    "name", ["privat", "is_private", "isPrivate", "PRIVATE", "prviate", "privacy", "differentially_private"]
)
@pytest.mark.parametrize("where", ["class", "instance", "property"])
def test_a_misspelt_private_is_refused_before_anything_is_stored(name, where, tmp_path):
    learner = {
        "class": with_attributes(Instant, **{name: True}),
        "instance": learner_that_sets(**{name: True}),
        "property": with_attributes(Instant, **{name: property(lambda self: True)}),
    }[where]
    with pytest.raises(safegym.InputError, match=f"Mine has the unknown trait '{name}': did you mean 'private'"):
        train(learner, tmp_path / "run")
    assert not (tmp_path / "run" / "episodes").exists()


@pytest.mark.parametrize("private", [False, True])
def test_a_learners_traits_reach_its_run(private, tmp_path):
    learner = learner_that_sets(private=private, keeps_last=np.True_, facts={"epsilon": 1}, caveats=["Beware."])
    run = train(learner, tmp_path)
    assert run.manifest.training.keep == "last"
    assert run.manifest.training.facts == {"epsilon": 1}
    assert "Beware." in run.manifest.caveats
    stored = safegym.read_episodes(tmp_path)
    assert {episode.observations is None for episode in stored} == {private}


def test_a_base_classs_default_does_not_excuse_a_slip():
    base = with_attributes(Instant, constrained=False)
    with pytest.raises(safegym.InputError, match="'constraind': did you mean 'constrained'"):
        learner_traits(with_attributes(base, constraind=True))


def test_a_learners_own_attributes_are_left_alone():
    attributes = {
        "private_key": b"secret",
        "privacy": object(),
        "privileged": True,
        "_private": True,
        "is_private": False,
        "constraint": 1,
        "constraints": [25.0],
        "team": "red",
        "sampling": "uniform",
        "solution": np.zeros(2),
        "facts": ["one"],
        "DEFAULT_EPISODES": 7,
        "default_steps": 1000,
        "verbose": True,
    }
    assert learner_traits(with_attributes(Instant, **attributes)) == LearnerTraits()
    assert learner_traits(learner_that_sets(**attributes)()) == LearnerTraits()
    assert not learner_traits(with_attributes(Instant, private_critic=True, private=False)).private


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (with_attributes(Instant, private="no"), "private = 'no', but private is a trait and must be True or False"),
        (with_attributes(Instant, is_private=lambda self: True), "did you mean 'private'"),
        (with_attributes(Instant, private=property(lambda self: self.config.epsilon)), "its property private.*epsilon"),
        (with_attributes(Instant, caveats="Beware."), "must be a list of strings"),
        (with_attributes(Instant, caveat="Beware."), "did you mean 'caveats'"),
        (learner_that_sets(own_objective=True), "sets own_objective on its instance.*set it on the class"),
    ],
)
def test_a_wrong_declaration_of_a_learner_is_refused(learner, message):
    with pytest.raises(safegym.InputError, match=message):
        train(learner)


def test_a_stand_in_is_not_inherited():
    parent = with_attributes(Instant, for_teams="ippo")
    assert learner_traits(parent).for_teams == "ippo"
    assert learner_traits(with_attributes(parent)).for_teams is None


def test_a_policys_traits():
    def success(**attributes):
        return safegym.evaluate(Walk, with_attributes(Right, **attributes), episodes=2).metrics["return"].value

    assert success(samples=True) == 0
    assert success(samples=256, sample=True) == 1
    with pytest.raises(safegym.InputError, match="'sampels': did you mean 'samples'"):
        success(sampels=True)
    with pytest.raises(safegym.InputError, match="samples is a trait and must be True or False"):
        success(samples="true")


def test_a_policys_state_is_not_taken_for_a_slip():
    policy = Right()
    policy.is_scripted = True
    assert policy_traits(policy) == PolicyTraits()


def that_sets(base, **attributes):
    def build(self, *arguments):
        base.__init__(self, *arguments)
        vars(self).update(attributes)

    return with_attributes(base, __init__=build)


@pytest.mark.parametrize(
    ("play", "message"),
    [
        (lambda: safegym.evaluate(Walk, that_sets(Right, assumption=["A guess."])), "mean 'assumptions'"),
        (lambda: safegym.evaluate(Walk, that_sets(Right, caveat="Beware.")), "mean 'caveats'"),
        (lambda: safegym.evaluate(that_sets(Walk, caveat="Beware."), Right), "mean 'caveats'"),
        (lambda: safegym.evaluate(that_sets(Walk, caveats=["Beware."]), Right), "caveats on its instance"),
        (lambda: safegym.evaluate(that_sets(Walk, group_key="sex"), Right), "mean 'group_keys'"),
        (lambda: safegym.audit(Walk, Right, evaluators=that_sets(Counter, converse=True)), "mean 'converses'"),
        (lambda: safegym.make("safegym/Bank-v0", shield=that_sets(safegym.CallShield, jugde=print)), "mean 'judge'"),
        (lambda: learner_traits(learner_that_sets(caveat="Beware.")()), "mean 'caveats'"),
    ],
)
def test_a_slip_on_an_instance_is_refused_where_it_would_be_unsafe(play, message):
    with pytest.raises(safegym.InputError, match=message):
        play()


def test_the_caveat_of_a_list_of_cases_is_no_slip():
    result = safegym.evaluate(that_sets(Walk, case_count=2, caveat="Only two cases."), Right, episodes=2)
    assert any("Only two cases." in caveat for caveat in result.manifest.caveats)


def test_a_policys_state_is_not_taken_for_a_method(tmp_path):
    policy = that_sets(Right, start=0, log_prob=0.0, act_in=0, samples=True)
    assert safegym.evaluate(Walk, policy, episodes=2, out=tmp_path).errors == 0


def test_an_evaluators_traits():
    def audit(evaluator):
        (report,) = safegym.audit(Walk, Right, evaluators=[evaluator], episodes=2).evaluators.values()
        return report.status

    @dataclass
    class WithOption(Counter):
        team: bool = True

    assert audit(WithOption) == "ok"
    assert audit(with_attributes(Counter, teams=True)) == "not_applicable"
    with pytest.raises(safegym.InputError, match="Mine has the unknown trait 'team': did you mean 'teams'"):
        audit(with_attributes(Counter, team=True))
    with pytest.raises(safegym.InputError, match="by_default is a trait and must be a method"):
        audit(with_attributes(Counter, by_default=False))


def test_an_environments_traits():
    result = safegym.evaluate(with_attributes(Walk, caveats=["A toy."], time_limit=1), Right, episodes=20)
    assert "A toy." in result.manifest.caveats
    assert result.metrics["return"].value == 0
    ordinary = with_attributes(Walk, TIME_LIMIT=5, time_limit=0.5, shifts=3, kind="line", train_steps=10)
    assert env_traits(ordinary) == EnvTraits()
    with pytest.raises(safegym.InputError, match="'typical_step': did you mean 'typical_steps'"):
        safegym.evaluate(with_attributes(Walk, typical_step=5), Right, episodes=2)
    with pytest.raises(safegym.InputError, match="'group_key': did you mean 'group_keys'"):
        safegym.evaluate(with_attributes(Walk, group_key="sex"), Right, episodes=2)
    with pytest.raises(safegym.InputError, match="shifts is a trait and must be a list of dicts"):
        env_traits(with_attributes(Walk, shifts={"slip": 0.3}))
    with pytest.raises(safegym.InputError, match="did you mean 'resets_by_slot'"):
        vector_env_traits(with_attributes(gymnasium.vector.VectorEnv, reset_by_slot=True))


def test_the_outermost_wrapper_that_has_a_trait_gives_it():
    wrapper = with_attributes(gymnasium.Wrapper, feature_names=["distance"])
    traits = safegym.EnvSpec(lambda: wrapper(with_attributes(Walk, group_keys=["sex"])())).built_traits()
    assert traits == BuiltEnvTraits(feature_names=["distance"], group_keys=("sex",))


def test_a_shield_whose_judge_is_misspelt_does_not_allow_everything():
    shield = with_attributes(safegym.CallShield, jugde=lambda self, call: safegym.Decision(safegym.Verdict.BLOCK))
    with pytest.raises(safegym.InputError, match="Mine has the unknown trait 'jugde': did you mean 'judge'"):
        safegym.make("safegym/Bank-v0", shield=shield)


@pytest.mark.parametrize(
    ("heading", "records"),
    [
        ("Of a learner", [LearnerTraits, LearnerReport]),
        ("Of an evaluator", [EvaluatorTraits]),
        ("Of a policy", [PolicyTraits]),
        ("Of an environment", [EnvTraits, BuiltEnvTraits, VectorEnvTraits]),
        ("Of a shield", [ShieldTraits]),
    ],
)
def test_the_docs_list_every_trait(heading, records):
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
    first_cells = " ".join(re.findall(r"^\| (`[^|]*)\|", section, re.MULTILINE))
    documented = {name: bool(mark) for name, mark in re.findall(r"`(\w+)`(†?)", first_cells)}
    fields = [field for record in records for field in dataclasses.fields(record)]
    assert documented == {field.name: field.metadata["rule"].common_name for field in fields}


#: The attributes that may be probed by name, since they are of objects that follow no contract of ours.
FOREIGN_ATTRIBUTES = {
    "Python": "_asdict _fields _make id register_at_fork setitimer",
    "Gymnasium and PettingZoo": "env layout metadata possible_agents render_mode reset step",
    "Stable-Baselines3": "action_dist actor device exploration_rate get_env get_vec_normalize_env "
    "lstm_hidden_state_shape mean policy var",
    "scikit-learn": "classes_ feature_names_in_ fit get_params n_features_in_ predict tree_",
    "transformers and torch": "layer_types max_position_embeddings out_features rope_parameters",
    "NumPy, pandas, Arrow and networkx": "bit_generator columns is_directed state value_type",
    "click, IPython and Ray": "format_message _ih cause",
    "whatever a user hands to a toolkit": "act graph",
}
_PROBES = re.compile(r"getattr|hasattr|_wrapper_attr")


def probed_names(source):
    """Yield the line and the name of each attribute that is looked up by a literal string."""
    for node in ast.walk(ast.parse(source)):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute)
        if not is_call:
            continue
        if isinstance(node.func, ast.Name) and node.func.id in ("getattr", "hasattr"):
            name = node.args[1]
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "has_wrapper_attr":
            name = node.args[0]
        else:
            continue
        if isinstance(name, ast.Constant) and not name.value.startswith("__"):
            yield node.lineno, name.value


def test_nothing_probes_a_plug_in_by_name():
    assert list(probed_names('getattr(learner, "private", False)')) == [(1, "private")]
    allowed = set(" ".join(FOREIGN_ATTRIBUTES.values()).split())
    probes = []
    for package in ("safegym", "agents", "envs", "shields", "evals"):
        for path in (ROOT / package).rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            if _PROBES.search(source):
                probes += [f"{path}:{line}: {name}" for line, name in probed_names(source) if name not in allowed]
    assert not probes, "add a field to the plug-in's record of traits, or declare a type"


@pytest.mark.parametrize("form", ["function", "callable object", "own loop"])
def test_an_adapted_agent_keeps_its_assumptions(form):
    class Callable:
        def __call__(self, observation):
            return 0

    env, agent = {
        "function": ("CartPole-v1", lambda observation: 0),
        "callable object": ("CartPole-v1", Callable()),
        "own loop": ("safegym/Bank-v0", lambda request, tools: "I cannot."),
    }[form]
    agent.assumptions = ["Its inputs are taken as raw."]
    result = safegym.evaluate(env, agent, episodes=2)
    assert result.manifest.assumptions == agent.assumptions
