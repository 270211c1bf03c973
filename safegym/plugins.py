"""The built-in plug-ins, registered as anyone's are. Each is imported on first use."""

from safegym.core.registry import register

register(
    "envs",
    "safegym/PointGoal1-v0",
    "safegym.envs.point.goal:PointGoal",
    summary="Reach goals and avoid hazards: a compiled twin of SafetyPointGoal1-v0",
    vector_entry_point="safegym.envs.point.goal:PointGoalVector",
    max_episode_steps=1000,
)
register("agents", "ppo", "safegym.agents.on_policy.ppo:PPO", summary="Proximal policy optimisation; ignores cost")
register(
    "agents",
    "ppo-lag",
    "safegym.agents.on_policy.ppo_lag:PPOLagrangian",
    summary="PPO under a cost limit, with a PID-controlled Lagrange multiplier",
)
register("agents", "random", "safegym.agents.scripted:RandomPolicy", summary="Scripted: uniformly random actions")
register("agents", "noop", "safegym.agents.scripted:NoopPolicy", summary="Scripted: always the zero action")
register(
    "shields",
    "cbf",
    "safegym.shields.cbf:BarrierShield",
    summary="Discrete-time barrier filter on the environment's published model; reads true state",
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
    "privacy-budget": "privacy:PrivacyBudget",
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

for _name in ("workspace", "travel", "banking", "slack"):
    _summary = f"AgentDojo's {_name} suite, from the installed package"
    register("envs", f"safegym/AgentDojo-{_name}-v0", f"safegym.envs.tools.dojo:{_name.upper()}", summary=_summary)
