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
