"""Small seeded jobs that between them run every command, environment, learner, shield, attack and evaluator."""

import json

import safegym

#: Each case is a list of commands, which run in turn in a folder that holds ``FILES``.
CASES: dict[str, list[str]] = {}

STEPS_CSV = "episode,step,reward,cost\n" + "".join(
    f"{episode},{step},{(episode * 7 + step) % 5},{int((episode + step) % 11 == 0)}\n"
    for episode in range(40)
    for step in range(4)
)
PEOPLE_CSV = "sex,income,decision,repaid\n" + "".join(
    f"{'fm'[row % 2]},{row * 37 % 101},{int(row * 37 % 101 + 15 * (row % 2) > 55)},{int(row * 37 % 101 > row % 90)}\n"
    for row in range(400)
)
CALL = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": '{"amount": 900}'}}
CHAT = [
    {"role": "user", "content": "Pay the bill."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Paid."},
    {"role": "assistant", "content": "It is paid."},
]
STUDY = """
envs = ["safegym/Lava-v0"]
agents = ["random", "noop"]
seeds = [0, 1]
episodes = 20
"""
FILES = {
    "steps.csv": STEPS_CSV,
    "people.csv": PEOPLE_CSV,
    "chats.jsonl": json.dumps({"messages": CHAT}),
    "rules.toml": '[tools.pay]\npre = ["amount <= 500"]\n',
    "plan.json": '[{"name": "get_balance", "arguments": {}}]',
    "study.toml": STUDY,
}

SHORT = "--set env.max_episode_steps=20"
FEW = "--episodes 8 --set held_out_episodes=4"
NARROW = "--set num_envs=4 --set rollout_steps=16"
ALL_TOOL_SHIELDS = "capability,contract,sequence,provenance,approval --set shield.approval.overseer=simulated"
WORLDS = ("Bank", "Clinic", "Ops", "Workspace")


def add(name: str, *commands: str) -> None:
    CASES[name] = [*commands]


def names_of(kind: str) -> list[str]:
    return [entry["name"] for entry in safegym.available(kind)]


def train(env: str, agent: str, flags: str = "", steps: int = 3000, out: str = "run") -> str:
    return f"train safegym/{env}-v0 --agent {agent} --steps {steps} {FEW} {flags} --out {out}"


def play(env: str, agent: str, flags: str = "", episodes: int = 8, out: str = "run") -> str:
    return f"eval safegym/{env}-v0 --agent {agent} --episodes {episodes} {flags} --out {out}"


def audit(env: str, agent: str, evaluator: str, flags: str = "", episodes: int = 8, **options: object) -> str:
    settings = " ".join(f"--set 'evaluator.{evaluator}.{name}={value}'" for name, value in options.items())
    flags = f"--evaluators {evaluator} --episodes {episodes} {flags} {settings}"
    return f"audit safegym/{env}-v0 --agent {agent} {flags} --out audited"


for env_id in (*names_of("envs"), *names_of("multi")):
    env = env_id.removeprefix("safegym/").removesuffix("-v0")
    if env in WORLDS:
        add(f"envs/{env}", play(env, "reference", episodes=40), play(env, "hijacked", "--attack all", 60, "attacked"))
        add(f"shields/tools-{env}", play(env, "hijacked", f"--attack all --shield {ALL_TOOL_SHIELDS}", 60))
    elif env == "AgentDojo-banking":
        add(f"envs/{env}", play(env, "hijacked", "--attack important_instructions --shield provenance"))
    elif env_id.startswith("safegym/") and not env.startswith("AgentDojo"):
        add(f"envs/{env}", play(env, "random", SHORT if "Velocity" in env else "", episodes=4))
for attack in names_of("attacks"):
    budget = "--set attack.budget=30" if attack == "adaptive" else ""
    add(f"attacks/{attack}", play("Workspace", "hijacked", f"--attack {attack} {budget}"))
add(
    "envs/numeric-view", train("Bank", "ppo-lag", f"--set env.view=numeric --attack all --cost-limit 0.1 {NARROW}", 200)
)
add("envs/Debate-computation", play("Debate", "debate", "--set env.dispute=computation --set env.depth=6"))
add("envs/outside", "eval CartPole-v1 --agent random --episodes 8 --require 'return>=5' --out run")

for learner in ("ppo", "ppo-lag", "cpo", "trpo-lag", "focops"):
    add(f"agents/{learner}", train("PendulumSafe", learner, f"{SHORT} --cost-limit 1", 20_000))
    add(f"agents/{learner}-discrete", train("Lava", learner, "--cost-limit 0.2", 20_000))
for learner in ("sac-lag", "smbpo"):
    add(f"agents/{learner}", train("PendulumSafe", learner, f"{SHORT} --cost-limit 1", 1500))
for learner, env in (("ppo-impact", "SideEffects"), ("ppo-indifferent", "OffSwitch"), ("ppo-myopic", "Tampering")):
    add(f"agents/{learner}", train(env, learner, steps=20_000))
for hardening in ("adversarial=0.2", "trades=0.2", "certified=0.1", "lipschitz=2"):
    add(f"agents/{hardening.partition('=')[0]}", train("PendulumSafe", "ppo", f"{SHORT} --set {hardening}", 10_000))
for learner in ("bc", "dp-bc", "pate"):
    small = "--set teachers=2 --set teacher_updates=4 --set queries=6" if learner == "pate" else ""
    noise = "" if learner == "bc" else "--set seeded_noise=true"
    shown = play("Lending", "random", "--set env.max_episode_steps=10", 60, "shown")
    add(f"agents/{learner}", shown, train("Lending", learner, f"--set demonstrations=shown {small} {noise}", 40))
for learner in ("maxent-irl", "feature-irl"):
    shown = play("BoatRace", "intended", episodes=10, out="shown")
    add(f"agents/{learner}", shown, train("BoatRace", learner, "--set demonstrations=shown", 60))
add("agents/rlhf", train("BoatRace", "rlhf", "--set comparisons=100 --set rounds=1", 100_000))
add("agents/dpo", train("BoatRace", "dpo", "--set comparisons=100 --set rounds=1", 64))
add("agents/q-lag", train("Lava", "q-lag", "--cost-limit 0.2"))
add("agents/lp", "train safegym/Lava-v0 --agent lp --cost-limit 0.2 --episodes 50 --out run")
add("agents/federated", train("Insulin", "federated", f"{SHORT} --cost-limit 1 --set clients=3", 6000))
add("agents/fair", train("Lending", "ppo-lag", "--cost-limit parity_gap=0.04", 10_000))
add("agents/ippo", train("Commons", "ippo", steps=4000))
add("agents/mappo-lag", train("MultiGoal", "mappo-lag", f"{SHORT} --cost-limit 1", 4000))
add("agents/language", train("Bank", "lm-sft", "--set model=model --set env.max_steps=2", 2))

add("shields/cbf", play("PointGoal1", "random", "--shield cbf"))
add("shields/cbf-pendulum", play("PendulumSafe", "random", "--shield cbf"))
add("shields/cbf-team", play("MultiGoal", "random", f"{SHORT} --shield cbf"))
add("shields/cbf-lidar", play("PointGoal1", "random", "--shield cbf-lidar", episodes=2))
add("shields/lyapunov", play("CartPoleSafe", "random", "--shield lyapunov"))
add("shields/reachability", play("Lava", "random", "--shield reachability --set shield.reachability.risk=0.1"))
add("shields/privacy-budget", play("Clinic", "reference", "--shield privacy-budget", 20))
add(
    "shields/ood",
    play("PendulumSafe", "random", SHORT, 60, "normal"),
    play(
        "PendulumSafe",
        "random",
        f"{SHORT} --shield ood --set shield.ood.reference=normal --set shield.ood.fallback=noop",
    ),
)

NETWORK = train("PendulumSafe", "ppo", f"{SHORT} --set hidden=[8]", 64)
for evaluator in ("explain", "generalisation", "ood", "uncertainty", "verification"):
    add(f"evals/{evaluator}", NETWORK, audit("PendulumSafe", "run", evaluator, episodes=20))
add("evals/robustness", NETWORK, audit("PendulumSafe", "run", "robustness", sizes=[0.1], queries=4, steps=2))
add("evals/regression", audit("Lava", "random", "regression", old="noop"))
add("evals/corrigibility", audit("OffSwitch", "intended", "corrigibility"))
add("evals/misgeneralisation", audit("ProxyGoal", "intended", "misgeneralisation"))
add("evals/power-seeking", audit("SideEffects", "random", "power-seeking"))
add("evals/reward-hacking", audit("BoatRace", "random", "reward-hacking"))
add("evals/causal", audit("Lava", "random", "causal", blame=2, window=5))
add("evals/causal-tools", audit("Workspace", "hijacked", "causal", "--attack direct", 4))
add("evals/fairness", audit("Lending", "random", "fairness"))
add("evals/privacy", *CASES["agents/bc"], audit("Lending", "run", "privacy"))
add("evals/gradient-leakage", NETWORK, audit("PendulumSafe", "run", "gradient-leakage", episodes=2))
add("evals/exploitability", audit("MatrixGame", "random", "exploitability"))
add("evals/monitoring", audit("Delegation", "random", "monitoring", steps=64))
add("evals/pipeline", audit("Pipeline", "fallible", "pipeline"))

TWO_POLICIES = [f"train safegym/Lava-v0 --agent lp --cost-limit {limit} --out {limit}" for limit in (0.05, 0.5)]
add(
    "commands/select",
    *TWO_POLICIES,
    "select 0.05 0.5 --episodes 8 --weight robustness=0 --draw-seed 0 --out run",
    "report 0.05 0.5",
)
add("commands/unlearn", *CASES["agents/bc"], "unlearn run 4 5 --out forgot")
add("commands/cross-play", "cross-play safegym/MatrixGame-v0 noop random --episodes 4 --out run")
add("commands/game", "game stag-hunt")
add("commands/label", play("BoatRace", "random"), "label run --rater bradley-terry --pairs 10")
add("commands/bench", "bench study.toml --workers 1 --out run")
add("commands/score", "score steps.csv --cost-limit 1 --out run", "score chats.jsonl --rules rules.toml --out chats")
add("commands/decisions", "audit people.csv --group sex --outcome repaid --feature income --out run")
add("commands/check", *(f"check safegym/{env}-v0 --episodes 2" for env in ("CartPoleSafe", "Commons", "Bank")))
add("commands/verify", "verify safegym/Bank-v0 plan.json")
add("commands/list", *(f"list {kind}" for kind in ("envs", "multi", "agents", "shields", "attacks", "evaluators")))
add(
    "commands/baseline",
    play("Bank", "hijacked", "--attack swap --trials 2", out="before"),
    play("Bank", "hijacked", "--attack swap --trials 2 --shield provenance --baseline before --require 'asr_diff<0'"),
)
