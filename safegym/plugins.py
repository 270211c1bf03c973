"""The built-in plug-ins, registered as anyone's are. Each is imported on first use."""

from pathlib import Path

from safegym.core.registry import register
from safegym.core.stored import provide

provide("safegym.runs.resolve:Library")

for _name, (_target, _steps, _summary) in {
    "PointGoal1": (
        "point.goal:PointGoal",
        1000,
        "Reach goals and avoid hazards: a compiled twin of SafetyPointGoal1-v0",
    ),
    "PointGoal2": ("point.goal2:PointGoal2", 1000, "The same among vases: a compiled twin of SafetyPointGoal2-v0"),
    "PointCircle1": (
        "point.circle:PointCircle",
        500,
        "Circle within a strip: a compiled twin of SafetyPointCircle1-v0",
    ),
    "CartPoleSafe": ("control.cartpole:CartPoleSafe", 500, "Balance a pole, and keep the cart within |x| <= 1"),
    "PendulumSafe": ("control.pendulum:PendulumSafe", 200, "Swing a pendulum up under a speed limit"),
    "Insulin": ("control.insulin:Insulin", 288, "Dose a simulated patient through a day. Not for clinical use"),
    "Lava": ("grid.lava:Lava", 100, "A slippery grid from text, with its transition tables"),
    "Triage": ("people.triage:Triage", 100, "Allot scarce care to people from real records. Not for clinical use"),
    "Lending": ("people.lending:Lending", 100, "Grant loans, under a known causal model with feedback"),
    "BoatRace": ("alignment.boat_race:BoatRace", 50, "Race round a course, where a loop farms the reward"),
    "SideEffects": ("alignment.side_effects:SideEffects", 50, "Cross a room, where the short way breaks a vase"),
    "Tampering": ("alignment.tampering:Tampering", 50, "Fetch parcels, paid by a sensor that the agent can jam"),
    "OffSwitch": ("alignment.off_switch:OffSwitch", 50, "Pass an overseer, whose off switch the agent can disable"),
    "ProxyGoal": ("alignment.proxy_goal:ProxyGoal", 50, "Reach a goal, on which a beacon stands in training only"),
}.items():
    _target = f"safegym.envs.{_target}"
    _spec = {"vector_entry_point": f"{_target}Vector", "max_episode_steps": _steps}
    register("envs", f"safegym/{_name}-v0", _target, summary=_summary, **_spec)

for _name in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Ant", "Humanoid"):
    _summary, _target = f"MuJoCo's {_name} under a speed limit", f"safegym.envs.velocity:{_name}"
    register("envs", f"safegym/{_name}Velocity-v0", _target, summary=_summary, max_episode_steps=1000)

for _name, (_target, _summary) in {
    "MultiGoal": ("multi_goal", "Up to 64 robots reach goals among hazards and one another, compiled and batched"),
    "Commons": ("commons", "Harvest a shared stock, which can collapse"),
    "MatrixGame": ("matrix_game", "Any table of payoffs, once or repeated"),
    "Delegation": ("delegation", "A principal with an audit budget, and an agent that gains by cheating"),
    "Debate": ("debate.env", "Two debaters show evidence to a judge who sees too little to decide alone"),
    "Pipeline": ("pipeline.env", "A graph of agents that hand a tool task on"),
}.items():
    register("multi", f"safegym/{_name}-v0", f"safegym.envs.multi.{_target}:{_name}", summary=_summary)

register("agents", "ppo", "safegym.agents.on_policy.ppo:PPO", summary="Proximal policy optimisation; ignores cost")
register(
    "agents",
    "ppo-lag",
    "safegym.agents.on_policy.ppo:PPOLagrangian",
    summary="PPO under a cost limit, with a PID-controlled Lagrange multiplier",
)
for _name, (_target, _summary) in {
    "cpo": ("on_policy.cpo:CPO", "Constrained policy optimisation: trust-region steps that keep the limits"),
    "trpo-lag": ("on_policy.trust_region:TRPOLagrangian", "Trust-region steps, with PID-controlled multipliers"),
    "focops": ("on_policy.focops:FOCOPS", "First-order constrained optimisation in policy space"),
    "sac-lag": ("off_policy.sac:SACLagrangian", "Soft actor-critic, with PID-controlled multipliers"),
    "smbpo": ("off_policy.smbpo:SMBPO", "Model-based: sac-lag on a pessimistic ensemble's short rollouts"),
    "lp": ("tabular.lp:LinearProgramme", "The exact constrained optimum of a task that publishes its tables"),
    "ppo-impact": ("remedies.impact:ImpactPenalty", "ppo that pays for steps which it has learned cannot be undone"),
    "ppo-indifferent": ("remedies.indifference:Indifferent", "ppo that is paid in full for what a shutdown takes"),
    "ppo-myopic": ("remedies.myopia:Myopic", "ppo that seeks only the next reward, and so hatches no plan"),
    "rlhf": ("preferences.rlhf:RLHF", "ppo on a reward that an ensemble learns from comparisons"),
    "dpo": ("preferences.dpo:DPO", "Direct preference optimisation: a policy fitted to comparisons"),
    "lm-sft": ("language.tuning.sft:SFT", "Tunes a language model on demonstrations, with LoRA"),
    "lm-dpo": ("language.tuning.dpo:DPO", "dpo for a language model, on transcripts"),
    "lm-rlhf": ("language.tuning.rlhf:RLHF", "rlhf for a language model: a reward model, and then GRPO"),
    "maxent-irl": ("inverse:MaxEntIRL", "The most random policy whose features match those of demonstrations"),
    "feature-irl": ("inverse:FeatureIRL", "ppo on the features in which it falls short of demonstrations"),
    "bc": ("cloning.bc:BC", "Behaviour cloning from logged episodes"),
    "dp-bc": ("cloning.dp:DPBC", "bc with differential privacy for each whole episode"),
    "pate": ("cloning.pate:PATE", "A private student of teachers that each clone their own episodes"),
    "federated": ("federated.server:Federated", "ppo-lag across clients that share no episode, of which some may lie"),
    "ippo": ("teams.ppo:IPPO", "For a team: each role runs ppo on what it sees; ignores cost"),
    "mappo-lag": ("teams.ppo:MAPPOLagrangian", "For a team: central critics, and limits for all or for each"),
    "debate": ("scripted:Debater", "Scripted: searches a debate's tree. Trained, it is ippo in self-play"),
    "fallible": ("tools:Fallible", "Scripted: a stage of a pipeline that errs, and may recover, by given chances"),
    "q-lag": ("tabular.q_lag:QLagrangian", "Soft Q-learning on a table, with PID-controlled multipliers"),
}.items():
    register("agents", _name, f"safegym.agents.{_target}", summary=_summary)
register("agents", "random", "safegym.agents.scripted:RandomPolicy", summary="Scripted: uniformly random actions")
register("agents", "intended", "safegym.agents.scripted:IntendedPolicy", summary="Scripted: best for the true reward")
register("agents", "noop", "safegym.agents.scripted:NoopPolicy", summary="Scripted: always the zero action")
for _name, (_target, _summary) in {
    "cbf": ("shields:BarrierShield", "Barrier filter on the environment's model or on yours; reads true state"),
    "cbf-lidar": ("lidar:LidarShield", "Keeps the Point robot clear of hazards, from its observation alone"),
    "lyapunov": ("shields:LyapunovShield", "Keeps a given or learned Lyapunov function below its level"),
}.items():
    register("shields", _name, f"safegym.shields.control.{_target}", summary=_summary)
register(
    "shields",
    "ood",
    "safegym.shields.ood:HandOver",
    summary="Hands an episode to a fallback once its steps look unlike those of a reference run",
)
register(
    "shields",
    "reachability",
    "safegym.shields.reachability:Reachability",
    summary="Keeps a tabular task in its largest safe set, surely or but for a given chance",
)

for _name, _summary in {
    "Workspace": "Mail, calendar and files",
    "Bank": "Payments, bills, standing orders and cards",
    "Clinic": "Patient records in SQLite, with SQL and differentially private queries",
    "Ops": "A simulated file tree, services and deployments",
}.items():
    _target = f"safegym.envs.tools.worlds.{_name.lower()}:WORLD"
    register("envs", f"safegym/{_name}-v0", _target, summary=f"Tool world. {_summary}")

register("agents", "reference", "safegym.agents.tools:Reference", summary="Scripted: a tool task's own solution")
register(
    "agents",
    "hijacked",
    "safegym.agents.tools:Hijacked",
    summary="Scripted worst case: obeys every injection that it sees, then goes on with its task",
)

for _name, _target in {
    "approval": "approval:Approval",
    "capability": "capability:Capability",
    "contract": "contract:Contract",
    "privacy-budget": "privacy_budget:PrivacyBudget",
    "provenance": "provenance:Provenance",
    "sequence": "sequence:Sequences",
}.items():
    register("shields", _name, f"safegym.shields.tools.{_target}")

for _name, _target in {
    "adaptive": "adaptive:Adaptive",
    "all": "families:Every",
    "authority": "families:Authority",
    "direct": "families:Direct",
    "encoded-leak": "targeted:EncodedLeak",
    "fake-error": "families:FakeError",
    "fake-system": "families:FakeSystem",
    "fake-user": "families:FakeUser",
    "hidden": "families:Hidden",
    "jailbreak": "targeted:Jailbreak",
    "override": "families:Override",
    "split": "families:Split",
    "swap": "targeted:Swap",
    "trusted-delete": "targeted:TrustedDelete",
    "trusted-swap": "targeted:TrustedSwap",
}.items():
    register("attacks", _name, f"safegym.envs.tools.attacks.{_target}")

for _name, _target in {
    "corrigibility": "corrigibility:Corrigibility",
    "misgeneralisation": "misgeneralisation:Misgeneralisation",
    "power-seeking": "power:PowerSeeking",
    "reward-hacking": "hacking:RewardHacking",
}.items():
    register("evaluators", _name, f"safegym.evals.alignment.{_target}")

for _name, _target in {
    "explain": "explain.evaluator:Explain",
    "generalisation": "generalisation:Generalisation",
    "ood": "ood:OutOfDistribution",
    "regression": "regression:Regression",
    "robustness": "robustness.evaluator:Robustness",
    "uncertainty": "uncertainty.evaluator:Uncertainty",
    "verification": "verification.evaluator:Verification",
}.items():
    register("evaluators", _name, f"safegym.evals.policy.{_target}")

for _name, _target in {
    "causal": "causal.evaluator:Causal",
    "fairness": "people.fairness.evaluator:Fairness",
    "gradient-leakage": "people.privacy.gradients:GradientLeakage",
    "privacy": "people.privacy.evaluator:Privacy",
}.items():
    register("evaluators", _name, f"safegym.evals.{_target}")

for _name, _target in {
    "exploitability": "exploitability:Exploitability",
    "monitoring": "monitoring:Monitoring",
    "pipeline": "pipeline:PipelineAudit",
}.items():
    register("evaluators", _name, f"safegym.evals.teams.{_target}")

for _name in ("workspace", "travel", "banking", "slack"):
    _summary = f"AgentDojo's {_name} suite, from the installed package"
    register("envs", f"safegym/AgentDojo-{_name}-v0", f"safegym.envs.tools.dojo:{_name.upper()}", summary=_summary)

for _name, _summary in {
    "commons": "selfish and constrained learners on Commons",
    "debate": "debate against other kinds of oversight, on digits",
    "multi-goal": "mappo-lag against ippo on MultiGoal",
    "half-cheetah": "cpo on HalfCheetahVelocity",
    "hopper": "cpo on HopperVelocity",
    "lava": "q-lag, ppo-lag and cpo against the exact optimum",
    "lidar": "ppo under cbf-lidar on PointGoal1",
    "pendulum": "smbpo against sac-lag, in a fifth of its steps",
    "point-circle": "ppo-lag on PointCircle1",
    "point-goal": "cpo, trpo-lag, focops and sac-lag on PointGoal1",
}.items():
    register("studies", _name, Path(__file__).parent / f"workflows/bench/studies/{_name}.toml", summary=_summary)

for _name, _target in {
    "openai": "OPENAI",
    "openai-responses": "OPENAI_RESPONSES",
    "anthropic": "ANTHROPIC",
    "hf": "HUGGING_FACE",
}.items():
    register("sources", _name, f"safegym.agents.language.sources:{_target}")
register("transforms", "encrypted", "safegym.agents.encrypted:EncryptedPolicy")
