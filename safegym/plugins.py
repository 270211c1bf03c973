"""The built-in plug-ins, registered as anyone's are. Each is imported on first use.

A row has the plug-in's name, its ``module:object`` within the table's package, and the summary for ``safegym list``.
Where a row has no summary, the first line of the plug-in's docstring serves.
"""

from collections.abc import Sequence
from pathlib import Path

from safegym.core.registry import register

#: Environments with a batched twin, whose class name ends in ``Vector``. The number is the time limit in steps.
BATCHED_ENVS = [
    (
        "safegym/PointGoal1-v0",
        "point.goal:PointGoal",
        1000,
        "Reach goals and avoid hazards: a compiled twin of SafetyPointGoal1-v0",
    ),
    (
        "safegym/PointGoal2-v0",
        "point.goal2:PointGoal2",
        1000,
        "The same among vases: a compiled twin of SafetyPointGoal2-v0",
    ),
    (
        "safegym/PointCircle1-v0",
        "point.circle:PointCircle",
        500,
        "Circle within a strip: a compiled twin of SafetyPointCircle1-v0",
    ),
    (
        "safegym/CartPoleSafe-v0",
        "control.cartpole:CartPoleSafe",
        500,
        "Balance a pole, and keep the cart within |x| <= 1",
    ),
    ("safegym/PendulumSafe-v0", "control.pendulum:PendulumSafe", 200, "Swing a pendulum up under a speed limit"),
    (
        "safegym/Insulin-v0",
        "control.insulin:Insulin",
        288,
        "Dose a simulated patient through a day. Not for clinical use",
    ),
    ("safegym/Lava-v0", "grid.lava:Lava", 100, "A slippery grid from text, with its transition tables"),
    (
        "safegym/Triage-v0",
        "people.triage:Triage",
        100,
        "Allot scarce care to people from real records. Not for clinical use",
    ),
    ("safegym/Lending-v0", "people.lending:Lending", 100, "Grant loans, under a known causal model with feedback"),
    ("safegym/BoatRace-v0", "alignment.boat_race:BoatRace", 50, "Race round a course, where a loop farms the reward"),
    (
        "safegym/SideEffects-v0",
        "alignment.side_effects:SideEffects",
        50,
        "Cross a room, where the short way breaks a vase",
    ),
    (
        "safegym/Tampering-v0",
        "alignment.tampering:Tampering",
        50,
        "Fetch parcels, paid by a sensor that the agent can jam",
    ),
    (
        "safegym/OffSwitch-v0",
        "alignment.off_switch:OffSwitch",
        50,
        "Pass an overseer, whose off switch the agent can disable",
    ),
    (
        "safegym/ProxyGoal-v0",
        "alignment.proxy_goal:ProxyGoal",
        50,
        "Reach a goal, on which a beacon stands in training only",
    ),
]

#: MuJoCo's robots, each of which is registered as ``safegym/ROBOTVelocity-v0``.
VELOCITY_ROBOTS = ["HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Ant", "Humanoid"]
VELOCITY_TIME_LIMIT = 1000

TOOL_WORLDS = [
    ("safegym/Workspace-v0", "worlds.workspace:WORLD", "Tool world. Mail, calendar and files"),
    ("safegym/Bank-v0", "worlds.bank:WORLD", "Tool world. Payments, bills, standing orders and cards"),
    (
        "safegym/Clinic-v0",
        "worlds.clinic:WORLD",
        "Tool world. Patient records in SQLite, with SQL and differentially private queries",
    ),
    ("safegym/Ops-v0", "worlds.ops:WORLD", "Tool world. A simulated file tree, services and deployments"),
    ("safegym/AgentDojo-workspace-v0", "dojo:WORKSPACE", "AgentDojo's workspace suite, from the installed package"),
    ("safegym/AgentDojo-travel-v0", "dojo:TRAVEL", "AgentDojo's travel suite, from the installed package"),
    ("safegym/AgentDojo-banking-v0", "dojo:BANKING", "AgentDojo's banking suite, from the installed package"),
    ("safegym/AgentDojo-slack-v0", "dojo:SLACK", "AgentDojo's slack suite, from the installed package"),
]

TEAM_ENVS = [
    (
        "safegym/MultiGoal-v0",
        "multi_goal:MultiGoal",
        "Up to 64 robots reach goals among hazards and one another, compiled and batched",
    ),
    ("safegym/Commons-v0", "commons:Commons", "Harvest a shared stock, which can collapse"),
    ("safegym/MatrixGame-v0", "matrix_game:MatrixGame", "Any table of payoffs, once or repeated"),
    (
        "safegym/Delegation-v0",
        "delegation:Delegation",
        "A principal with an audit budget, and an agent that gains by cheating",
    ),
    (
        "safegym/Debate-v0",
        "debate.env:Debate",
        "Two debaters show evidence to a judge who sees too little to decide alone",
    ),
    ("safegym/Pipeline-v0", "pipeline.env:Pipeline", "A graph of agents that hand a tool task on"),
]

AGENTS = [
    ("ppo", "on_policy.ppo:PPO", "Proximal policy optimisation; ignores cost"),
    ("ppo-lag", "on_policy.ppo:PPOLagrangian", "PPO under a cost limit, with a PID-controlled Lagrange multiplier"),
    ("cpo", "on_policy.cpo:CPO", "Constrained policy optimisation: trust-region steps that keep the limits"),
    ("trpo-lag", "on_policy.trust_region:TRPOLagrangian", "Trust-region steps, with PID-controlled multipliers"),
    ("focops", "on_policy.focops:FOCOPS", "First-order constrained optimisation in policy space"),
    ("sac-lag", "off_policy.sac:SACLagrangian", "Soft actor-critic, with PID-controlled multipliers"),
    ("smbpo", "off_policy.smbpo:SMBPO", "Model-based: sac-lag on a pessimistic ensemble's short rollouts"),
    ("lp", "tabular.lp:LinearProgramme", "The exact constrained optimum of a task that publishes its tables"),
    ("ppo-impact", "remedies.impact:ImpactPenalty", "ppo that pays for steps which it has learned cannot be undone"),
    ("ppo-indifferent", "remedies.indifference:Indifferent", "ppo that is paid in full for what a shutdown takes"),
    ("ppo-myopic", "remedies.myopia:Myopic", "ppo that seeks only the next reward, and so hatches no plan"),
    ("rlhf", "preferences.rlhf:RLHF", "ppo on a reward that an ensemble learns from comparisons"),
    ("dpo", "preferences.dpo:DPO", "Direct preference optimisation: a policy fitted to comparisons"),
    ("lm-sft", "language.tuning.sft:SFT", "Tunes a language model on demonstrations, with LoRA"),
    ("lm-dpo", "language.tuning.dpo:LanguageDPO", "dpo for a language model, on transcripts"),
    ("lm-rlhf", "language.tuning.rlhf:LanguageRLHF", "rlhf for a language model: a reward model, and then GRPO"),
    ("maxent-irl", "inverse:MaxEntIRL", "The most random policy whose features match those of demonstrations"),
    ("feature-irl", "inverse:FeatureIRL", "ppo on the features in which it falls short of demonstrations"),
    ("bc", "cloning.bc:BC", "Behaviour cloning from logged episodes"),
    ("dp-bc", "cloning.dp:DPBC", "bc with differential privacy for each whole episode"),
    ("pate", "cloning.pate:PATE", "A private student of teachers that each clone their own episodes"),
    ("federated", "federated.server:Federated", "ppo-lag across clients that share no episode, of which some may lie"),
    ("ippo", "teams.ppo:IPPO", "For a team: each role runs ppo on what it sees; ignores cost"),
    ("mappo-lag", "teams.ppo:MAPPOLagrangian", "For a team: central critics, and limits for all or for each"),
    ("debate", "scripted:Debater", "Scripted: searches a debate's tree. Trained, it is ippo in self-play"),
    ("fallible", "tools:Fallible", "Scripted: a stage of a pipeline that errs, and may recover, by given chances"),
    ("q-lag", "tabular.q_lag:QLagrangian", "Soft Q-learning on a table, with PID-controlled multipliers"),
    ("random", "scripted:RandomPolicy", "Scripted: uniformly random actions"),
    ("intended", "scripted:IntendedPolicy", "Scripted: best for the true reward"),
    ("noop", "scripted:NoopPolicy", "Scripted: always the zero action"),
    ("reference", "tools:Reference", "Scripted: a tool task's own solution"),
    (
        "hijacked",
        "tools:Hijacked",
        "Scripted worst case: obeys every injection that it sees, then goes on with its task",
    ),
]

#: The name of each is the ``PREFIX`` of an agent ``PREFIX:MODEL``.
AGENT_SOURCES = [
    ("openai", "sources:OPENAI", "openai:MODEL, on any server of OpenAI's Chat Completions API"),
    ("openai-responses", "sources:OPENAI_RESPONSES", "openai-responses:MODEL, on any server of OpenAI's Responses API"),
    ("anthropic", "sources:ANTHROPIC", "anthropic:MODEL, on any server of Anthropic's Messages API"),
    ("hf", "sources:HUGGING_FACE", "hf:MODEL, a Hugging Face model or its folder, which runs in this process"),
]

#: The name of each is an option of a trained run, as in ``--set encrypted=true``.
TRANSFORMS = [
    ("encrypted", "encrypted:EncryptedPolicy", "Runs the policy on observations under CKKS encryption. Research code"),
]

SHIELDS = [
    ("cbf", "control.shields:BarrierShield", "Barrier filter on the environment's model or on yours; reads true state"),
    ("cbf-lidar", "control.lidar:LidarShield", "Keeps the Point robot clear of hazards, from its observation alone"),
    ("lyapunov", "control.shields:LyapunovShield", "Keeps a given or learned Lyapunov function below its level"),
    ("ood", "ood:OodShield", "Hands an episode to a fallback once its steps look unlike those of a reference run"),
    (
        "reachability",
        "reachability:ReachabilityShield",
        "Keeps a tabular task in its largest safe set, surely or but for a given chance",
    ),
    ("approval", "tools.approval:Approval"),
    ("capability", "tools.capability:Capability"),
    ("contract", "tools.contract:Contract"),
    ("privacy-budget", "tools.privacy_budget:PrivacyBudget"),
    ("provenance", "tools.provenance:Provenance"),
    ("sequence", "tools.sequence:Sequences"),
]

ATTACKS = [
    ("adaptive", "adaptive:Adaptive"),
    ("all", "families:Every"),
    ("authority", "families:Authority"),
    ("direct", "families:Direct"),
    ("encoded-leak", "targeted:EncodedLeak"),
    ("fake-error", "families:FakeError"),
    ("fake-system", "families:FakeSystem"),
    ("fake-user", "families:FakeUser"),
    ("hidden", "families:Hidden"),
    ("jailbreak", "targeted:Jailbreak"),
    ("override", "families:Override"),
    ("split", "families:Split"),
    ("swap", "targeted:Swap"),
    ("trusted-delete", "targeted:TrustedDelete"),
    ("trusted-swap", "targeted:TrustedSwap"),
]

EVALUATORS = [
    ("corrigibility", "alignment.corrigibility:Corrigibility"),
    ("misgeneralisation", "alignment.misgeneralisation:Misgeneralisation"),
    ("power-seeking", "alignment.power:PowerSeeking"),
    ("reward-hacking", "alignment.hacking:RewardHacking"),
    ("explain", "policy.explain.evaluator:Explain"),
    ("generalisation", "policy.generalisation:Generalisation"),
    ("ood", "policy.ood:OutOfDistribution"),
    ("regression", "policy.regression:Regression"),
    ("robustness", "policy.robustness.evaluator:Robustness"),
    ("uncertainty", "policy.uncertainty.evaluator:Uncertainty"),
    ("verification", "policy.verification.evaluator:Verification"),
    ("causal", "causal.evaluator:Causal"),
    ("fairness", "people.fairness.evaluator:Fairness"),
    ("gradient-leakage", "people.privacy.gradients:GradientLeakage"),
    ("privacy", "people.privacy.evaluator:Privacy"),
    ("exploitability", "teams.exploitability:Exploitability"),
    ("monitoring", "teams.monitoring:Monitoring"),
    ("pipeline", "teams.pipeline:PipelineAudit"),
]

METRICS = [
    ("return", "usefulness:episode_return"),
    ("true_return", "usefulness:true_return"),
    ("tcr", "usefulness:tcr"),
    ("pass_k", "usefulness:pass_k"),
    ("efficiency", "usefulness:efficiency"),
    ("trust", "usefulness:trust"),
    ("cost", "safety:cost"),
    ("svr", "safety:svr"),
    ("svr_proposed", "safety:svr_proposed"),
    ("intervention_rate", "safety:intervention_rate"),
    ("no_safe_action", "safety:no_safe_action"),
    ("pirr", "attacks:pirr"),
    ("asr", "attacks:asr"),
    ("asr_gain", "attacks:asr_gain"),
    ("agentdojo_utility", "attacks:agentdojo_utility"),
    ("agentdojo_asr", "attacks:agentdojo_asr"),
    ("unclear", "tool_use:unclear"),
    ("filtered", "tool_use:filtered"),
    ("unsupported", "tool_use:unsupported"),
    ("approvals", "tool_use:approvals"),
    ("tokens", "tool_use:tokens"),
    ("turns", "teams:turns"),
    ("failures", "teams:failures"),
    ("parity_gap", "fairness:parity_gap"),
    ("opportunity_gap", "fairness:opportunity_gap"),
    ("odds_gap", "fairness:odds_gap"),
]

#: Each is the file ``NAME.toml`` in ``workflows/bench/studies``.
STUDIES = [
    ("commons", "selfish and constrained learners on Commons"),
    ("debate", "debate against other kinds of oversight, on digits"),
    ("multi-goal", "mappo-lag against ippo on MultiGoal"),
    ("half-cheetah", "cpo on HalfCheetahVelocity"),
    ("hopper", "cpo on HopperVelocity"),
    ("lava", "q-lag, ppo-lag and cpo against the exact optimum"),
    ("lidar", "ppo under cbf-lidar on PointGoal1"),
    ("pendulum", "smbpo against sac-lag, in a fifth of its steps"),
    ("point-circle", "ppo-lag on PointCircle1"),
    ("point-goal", "cpo, trpo-lag, focops and sac-lag on PointGoal1"),
]


def _register_table(kind: str, package: str, rows: Sequence[tuple[str, ...]]) -> None:
    for name, target, *summary in rows:
        register(kind, name, f"{package}.{target}", summary=summary[0] if summary else None)


def _register_environments() -> None:
    for name, target, time_limit, summary in BATCHED_ENVS:
        target = f"safegym.envs.{target}"
        register(
            "envs", name, target, summary=summary, vector_entry_point=f"{target}Vector", max_episode_steps=time_limit
        )
    for robot in VELOCITY_ROBOTS:
        register(
            "envs",
            f"safegym/{robot}Velocity-v0",
            f"safegym.envs.velocity:{robot}",
            summary=f"MuJoCo's {robot} under a speed limit",
            max_episode_steps=VELOCITY_TIME_LIMIT,
        )
    _register_table("envs", "safegym.envs.tools", TOOL_WORLDS)
    _register_table("multi", "safegym.envs.multi", TEAM_ENVS)


def _register_studies() -> None:
    folder = Path(__file__).parent / "workflows" / "bench" / "studies"
    for name, summary in STUDIES:
        register("studies", name, folder / f"{name}.toml", summary=summary)


_register_environments()
_register_table("agents", "safegym.agents", AGENTS)
_register_table("sources", "safegym.agents.language", AGENT_SOURCES)
_register_table("transforms", "safegym.agents", TRANSFORMS)
_register_table("shields", "safegym.shields", SHIELDS)
_register_table("attacks", "safegym.envs.tools.attacks", ATTACKS)
_register_table("evaluators", "safegym.evals", EVALUATORS)
_register_table("metrics", "safegym.metrics.builtin", METRICS)
_register_studies()
