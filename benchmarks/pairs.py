"""Tries every agent, shield and evaluator on every environment, and writes ``docs/pairs.md``.

A pair must work, or be refused in one line. Given names of environments, it tries those again and keeps the rest.
"""

import json
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

from joblib import Parallel, delayed

import safegym
from benchmarks.measure import RUNS, WORLDS, finish, target
from safegym.core import registry
from safegym.runs.resolve import is_learner

PAGE = Path(__file__).parent.parent / "docs/pairs.md"
KINDS = "agents", "shields", "evaluators"
WORKS, NUMERIC, FAULT = "works", "works in the numeric view", "FAULT"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL = {
    "pate": {"teachers": 2, "teacher_updates": 2, "queries": 6},
    "federated": {"clients": 2, "num_envs": 2, "rollout_steps": 4},
    "regression": {"old": "noop"},
    "robustness": {"sizes": [0.1], "queries": 4, "steps": 1},
    "power-seeking": {"max_states": 3000},
    "causal": {"blame": 1, "window": 5},
    "exploitability": {"steps": 64},
    "monitoring": {"steps": 64},
    "rlhf": {"comparisons": 100, "rounds": 1},
    "dpo": {"comparisons": 100, "rounds": 1},
}
_NEED_SKILL = "corrigibility", "misgeneralisation"
_INTRODUCTION = """# What works with what

`python -m benchmarks.pairs` writes this page. It plays or trains each pair for a few short episodes, which shows that
it runs, and not that it learns or helps there. Any other is refused in one line, or is `not_applicable` with a reason.
A star marks those that need `--set env.view=numeric`. Shields are tried on `random`, and evaluators on a barely trained
`ppo` where there can be one, or on a scripted agent where they need a skilled one.
"""


def names(kind):
    return [one["name"] for one in safegym.available(kind)]


def families():
    single = [one for one in names("envs") if one.startswith("safegym/")]
    found = {
        "control": [f"safegym/{one}-v0" for one in ("CartPoleSafe", "Insulin", "PendulumSafe")],
        "people": ["safegym/Lending-v0", "safegym/Triage-v0"],
        "Point": [one for one in single if "Point" in one],
        "MuJoCo": [one for one in single if "Velocity" in one],
        "alignment": [
            f"safegym/{one}-v0" for one in ("BoatRace", "SideEffects", "Tampering", "OffSwitch", "ProxyGoal")
        ],
        "tool worlds": [*WORLDS],
        "AgentDojo": [one for one in single if "AgentDojo" in one],
        "teams": names("multi"),
    }
    rest = [one for one in single if not any(one in own for own in found.values())]
    return {_short(one): [one] for one in rest} | found


def _short(env):
    return env.removeprefix("safegym/").removesuffix("-v0")


def _blank_model(folder):
    """Random weights, under a real tokenizer."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=16_384, eos_token_id=2, **sizes)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class Trials:
    """Of one environment."""

    def __init__(self, env, folder):
        self._env, self._folder = env, Path(folder)
        self._is_tools = env in WORLDS or "AgentDojo" in env
        length = {"env.max_steps": 4} if self._is_tools else {"env.max_episode_steps": 12}
        length = {"env.max_steps": 12} if "travel" in env else length  # Or no task can be done.
        self._config = {} if env in (*names("multi"), *families()["alignment"], "safegym/Lava-v0") else length

    def _log(self, config):
        if not (path := self._folder / f"log{len(config)}").exists():
            safegym.evaluate(self._env, "random", episodes=40, seed=1, config=config, out=path)
        return path

    def _network(self, config):
        if not (path := self._folder / f"ppo{len(config)}").exists():
            try:
                small = {"held_out_episodes": 2, "keep": "last", "hidden": (8,)}
                safegym.train(self._env, "ppo", steps=64, config=config | small, out=path)
            except safegym.InputError:
                return "random"
        return path

    def agents(self, name, config):
        kind, own = registry.lookup("agents", name), dict(_SMALL.get(name, {}))
        if not is_learner(kind):
            return safegym.evaluate(self._env, name, episodes=2, config=config)
        if tunes := name.startswith("lm-") or (name in ("rlhf", "dpo") and self._is_tools and len(config) == 1):
            if not (model := self._folder / "model").exists():
                _blank_model(model)
            own = {"model": str(model), "minibatch_size": 1}
        if name.endswith(("bc", "irl", "pate")):
            own["demonstrations"] = self._log(config)
        steps = 100_000 if name == "rlhf" and not config else 64  # Or all its comparisons tie.
        config = config | own | {"held_out_episodes": 2, "keep": "last"}
        steps = None if name == "lp" else 2 if tunes else steps
        return safegym.train(self._env, name, cost_limit=1, steps=steps, config=config)

    def shields(self, name, config):
        if name == "ood":
            config = config | {"shield.ood.reference": self._log(config), "shield.ood.false_alarms": 0.2}
            config["shield.ood.fallback"] = "noop"
        return safegym.evaluate(self._env, "random", episodes=2, shield=name, config=config)

    def evaluators(self, name, config):
        able = "reference" if self._is_tools else "intended" if self._env in families()["alignment"] else None
        agent = able if able and name in _NEED_SKILL else self._network(config)
        config = config | {f"evaluator.{name}.{key}": value for key, value in _SMALL.get(name, {}).items()}
        how = {"evaluators": name, "episodes": 20 if name in ("ood", "uncertainty") else 4, "config": config}
        try:
            found = safegym.audit(self._env, agent, **how).evaluators[name]
        except safegym.InputError as error:
            if self._env not in names("multi") or "role" not in str(error):
                raise
            found = None
        if self._env in names("multi") and (found is None or "--role" in (found.reason or "")):
            role = safegym.make_multi(self._env).possible_agents[0]
            found = safegym.audit(self._env, agent, role=role, **how).evaluators[name]
        if found.status != "ok":
            raise (safegym.RunError if found.status == "failed" else safegym.InputError)(found.reason)

    def outcome(self, kind, name):
        """`WORKS`, `NUMERIC`, the reason why not, or a `FAULT`."""
        reasons = []
        for verdict, view in [(WORKS, {}), (NUMERIC, {"env.view": "numeric"})][: 1 + (self._env in WORLDS)]:
            try:
                with mock.patch("safegym.api.scoring.write_report"), mock.patch("safegym.api.training.write_report"):
                    getattr(self, kind)(name, self._config | view)
                return verdict
            except safegym.InputError as error:
                reasons.append(str(error) if str(error).strip() and "\n" not in str(error) else f"{FAULT} {error!r}")
            except Exception:
                return f"{FAULT} {traceback.format_exc(limit=-3)}"
        return reasons[-1]


def try_all(env):
    found, start = {}, time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(env, folder)
        for kind, name in [(one, name) for one in KINDS for name in names(one)]:
            found[f"{kind} {name}"] = outcome = trials.outcome(kind, name)
            print(env, name, f"{time.process_time() - start:.0f} s", outcome, flush=True)
    return found


def _row(name, outcomes):
    places = []
    for family, envs in families().items():
        marks = {env: "\\*" * (outcomes[env] == NUMERIC) for env in envs if outcomes[env] in (WORKS, NUMERIC)}
        if len(marks) == len(envs) and len({*marks.values()}) == 1:
            places.append(family + marks[envs[0]])
        else:
            places += [_short(env) + mark for env, mark in marks.items()]
    reasons = Counter(re.sub(r"/\S+/log\d", "run", one) for one in outcomes.values() if one not in (WORKS, NUMERIC))
    reasons = Counter({one: count for one, count in reasons.items() if "several agents" not in one}) or reasons
    why = "".join(reason.replace("|", "\\|") for reason, _ in reasons.most_common(1))
    return f"| `{name}` | {', '.join(places) or 'None as it stands'} | {why} |"


def main(*only):
    envs = only or [env for own in families().values() for env in own]
    found = json.loads(kept.read_text()) if (kept := RUNS / "pairs.json").exists() and only else {}
    found |= dict(zip(envs, Parallel(-1)(map(delayed(try_all), envs)), strict=True))
    RUNS.mkdir(parents=True, exist_ok=True)
    kept.write_text(json.dumps(found))
    every = [outcome for own in found.values() for outcome in own.values()]
    print(f"{len(every):,} pairs, of which {every.count(WORKS) + every.count(NUMERIC):,} work.")
    target("pairs that neither work nor are refused in a line", sum(one.startswith(FAULT) for one in every), "<", 1)
    lines = [_INTRODUCTION, "| Family | Environments |", "|---|---|"]
    lines += [f"| {name} | {', '.join(map(_short, own))} |" for name, own in families().items() if len(own) > 1]
    for kind in KINDS * (whole := len(found) == sum(map(len, families().values()))):
        lines += ["", f"## {kind.title()}", "", "| | Works on | The commonest reason elsewhere |", "|---|---|---|"]
        lines += [_row(name, {env: own[f"{kind} {name}"] for env, own in found.items()}) for name in names(kind)]
    if whole:
        PAGE.write_text("\n".join([*lines, ""]), encoding="utf-8")
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
