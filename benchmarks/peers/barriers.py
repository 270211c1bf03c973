"""Times cbfpy on the problem in a file, and adds its answers there. Runs in cbfpy's own virtual environment."""

import json
import os
import sys
import time

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}

import jax
import jax.numpy as jnp
import numpy as np
from cbfpy import CBF, CBFConfig

problem = dict(np.load(sys.argv[1]))


class Config(CBFConfig):
    def __init__(self):
        bound = float(problem["bound"])
        super().__init__(4, 2, [-bound] * 2, [bound] * 2, solver_tol=1e-6, backend="elastiqp")

    def f(self, z):
        return jnp.array([z[2], z[3], 0.0, 0.0])

    def g(self, z):
        return jnp.eye(4, 2, -2)

    def h_2(self, z):
        return jnp.square(z[:2] - problem["centres"]).sum(axis=1) - float(problem["radius"]) ** 2


single = CBF.from_config(Config()).safety_filter
states, actions = problem["states"], problem["actions"]
rates = {}
for name, function, rows in ("single", single, None), ("batched", jax.jit(jax.vmap(single)), 1024):
    parts = list(zip(*(one.reshape(-1, rows, one.shape[1]) if rows else one for one in (states, actions)), strict=True))
    function(*parts[0])
    for _ in range(3):
        start = time.process_time()
        answers = [np.asarray(function(*one)) for one in parts]
        rates[name] = max(rates.get(name, 0), len(states) / (time.process_time() - start))
np.savez(sys.argv[1], answers=np.concatenate(answers))
print(json.dumps(rates))
