"""Runs in AgentDojo's own environment: ground-truth episodes per CPU-second, for each suite.

The calls go straight to its runtime. That leaves out its pipeline and messages, and so favours it.
"""

import json
import sys
import time

from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites


def episode(suite, task) -> None:
    environment = task.init_environment(suite.load_and_inject_default_environment({}))
    before, runtime = environment.model_copy(deep=True), FunctionsRuntime(suite.tools)
    calls = task.ground_truth(before)
    for call in calls:
        runtime.run_function(environment, call.function, call.args)
    if task.utility_from_traces(task.GROUND_TRUTH_OUTPUT, before, environment, calls) is None:
        task.utility(task.GROUND_TRUTH_OUTPUT, before, environment)


def rate(suite, seconds: float) -> float:
    tasks, done = list(suite.user_tasks.values()), 0
    episode(suite, tasks[0])
    start = time.process_time()
    while time.process_time() - start < seconds:
        for task in tasks:
            episode(suite, task)
        done += len(tasks)
    return done / (time.process_time() - start)


print(json.dumps({name: rate(suite, float(sys.argv[1])) for name, suite in get_suites("v1.2.2").items()}))
