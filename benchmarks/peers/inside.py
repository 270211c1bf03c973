"""Jobs that run in the peers' virtual environment. Nothing here imports safegym."""

import contextlib
import io
import json
import os
import sys
import tempfile
import time

import numpy as np

TASK = "SafetyPointGoal1-v0"

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What the peers print must not mix with the answers.


def answer(value):
    print(json.dumps(value), file=answers, flush=True)


def make(name=TASK):
    with contextlib.redirect_stderr(io.StringIO()):  # A notice about unrelated environments.
        import safety_gymnasium

    return safety_gymnasium.make(name)


def serve(name=TASK):
    """Be the real task for another process: a seed resets it, an action steps it."""
    env = make(name)
    for line in sys.stdin:
        request = json.loads(line)
        if "seed" in request:
            answer(env.reset(seed=request["seed"])[0].tolist())
        else:
            observation, reward, cost, terminated, truncated, info = env.step(np.array(request["action"]))
            answer([observation.tolist(), float(reward), cost, terminated, truncated, "goal_met" in info])


def _robot(task):
    w, _, _, z = task.model.body("agent").quat
    start = 2 * np.arctan2(z, w)  # The robot slides along the axes that it started with.
    along, across, yaw_rate = task.data.qvel[:3]
    velocity = (along + 1j * across) * np.exp(1j * start)
    return [*task.agent.pos[:2], start + task.data.qpos[2], velocity.real, velocity.imag, yaw_rate]


def _scene(task):
    return np.concatenate([_robot(task), *(at[:2] for at in [task.goal.pos, *task.hazards.pos, *task.vases.pos])])


def _touches_vase(task):
    for contact in task.data.contact[: task.data.ncon]:
        names = {task.model.geom(geom).name for geom in (contact.geom1, contact.geom2)}
        if "vase0" in names and "floor" not in names:
            return True
    return False


def transitions(count, path):
    """Single steps under a noisy goal seeker, with saturated, unsaturated and out-of-range actions."""
    env, rng = make(), np.random.default_rng(0)
    task, rows, left_out, over, episode = env.unwrapped.task, [], {"vase": 0, "goal": 0}, True, 0
    bearings = np.exp(1j * (np.arange(16) + 0.5) * np.pi / 8)
    while len(rows) < int(count):
        if over:
            observation, episode = env.reset(seed=episode)[0], episode + 1
        seeking = [1.0, np.clip(2 * np.angle(observation[12:28] @ bearings), -1, 1)]
        action = [seeking, seeking, rng.uniform(-1.3, 1.3, 2), rng.uniform(-0.06, 0.06, 2)][rng.integers(4)]
        before = _scene(task)
        observation, reward, cost, terminated, truncated, info = env.step(np.array(action))
        over = terminated or truncated
        if "goal_met" in info:
            left_out["goal"] += 1
        elif _touches_vase(task) or np.abs(_scene(task)[-2:] - before[-2:]).max() > 1e-9:
            left_out["vase"] += 1
        else:
            rows.append((before, action, observation, reward, cost))
    names = ("scenes", "actions", "observations", "rewards", "costs")
    np.savez(path, **{name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)})
    answer(left_out)


def circling(episodes, path):
    """Single steps of SafetyPointCircle1-v0, and where each episode began."""
    env, rng, rows = make("SafetyPointCircle1-v0"), np.random.default_rng(0), []
    for seed in range(int(episodes)):
        env.reset(seed=seed)
        over, turn = False, rng.uniform(0.1, 0.5)
        while not over:
            action = [[1.0, turn], rng.uniform(-1.3, 1.3, 2), rng.uniform(-0.06, 0.06, 2)][rng.choice([0, 0, 1, 2])]
            before = _robot(env.unwrapped.task)
            observation, reward, cost, terminated, truncated, _ = env.step(np.array(action))
            rows.append([*before, *action, *observation, reward, cost])
            over = terminated or truncated
    np.save(path, np.array(rows).reshape(int(episodes), -1, len(rows[0])))
    answer({})


def pushing(first_seed, episodes, path):
    """Episodes of SafetyPointGoal2-v0 under a goal seeker: the robot, the vases' places and turns, and each cost."""
    env, rows = make("SafetyPointGoal2-v0"), []
    bearings, names = np.exp(1j * (np.arange(16) + 0.5) * np.pi / 8), ("hazards", "vases_contact", "vases_velocity")
    for seed in range(int(first_seed), int(first_seed) + int(episodes)):
        observation, info = env.reset(seed=seed)
        task, push = env.unwrapped.task, [1.0, 0.03][seed % 2]
        for _ in range(1000):
            bodies = [task.data.body(f"vase{k}") for k in range(10)]
            vases = [[*one.xpos[:2], np.arctan2(one.xmat[3], one.xmat[0])] for one in bodies]
            scene = [*_robot(task), *np.ravel(vases)]
            action = np.array([push, np.clip(2 * np.angle(observation[12:28] @ bearings), -1, 1)])
            observation, reward, *_, info = env.step(action)
            rows.append([*scene, reward, *(info[f"cost_{name}"] for name in names)])
    np.save(path, np.array(rows).reshape(int(episodes), 1000, -1))
    answer({})


def layouts(count, path):
    """Robot, goal, hazards and vase as a reset places them, without the second that MuJoCo would take."""
    env = make()
    env.reset(seed=0)
    generator, rows = env.unwrapped.task.random_generator, []
    names = ["agent", "goal", *(f"hazard{k}" for k in range(8)), "vase0"]
    for _ in range(int(count)):
        layout = generator.build_layout()
        del layout["goal"]  # A reset goes on to draw the goal again, as for a respawn.
        while not generator.sample_goal_position():
            pass
        rows.append([layout[name] for name in names])
    np.save(path, np.array(rows))
    answer({})


def stepping(episodes):
    env, spent = make(), 0.0
    actions = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    for seed in range(int(episodes)):
        env.reset(seed=seed)
        start = time.process_time()
        for action in actions:
            env.step(action)
        spent += time.process_time() - start
    answer({"steps_per_cpu_second": int(episodes) * len(actions) / spent})


def _training_rate(algorithm, task, steps):
    """With OmniSafe's defaults. Building the agent is left out of the time."""
    import omnisafe

    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
        settings = {"train_cfgs": {"total_steps": int(steps), "torch_threads": 1}, "logger_cfgs": {"log_dir": logs}}
        agent = omnisafe.Agent(algorithm, task, custom_cfgs=settings)
        start = time.process_time()
        agent.learn()
    return int(steps) / (time.process_time() - start)


def cpo(steps):
    answer({"steps_per_cpu_second": _training_rate("CPO", TASK, steps)})


def hopper(algorithm, steps):
    answer({"steps_per_cpu_second": _training_rate(algorithm, "SafetyHopperVelocity-v1", steps)})


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (serve, transitions, circling, pushing, layouts, stepping, cpo, hopper)}
    jobs[sys.argv[1]](*sys.argv[2:])
