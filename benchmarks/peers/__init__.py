"""The peers, in virtual environments of their own: Safety-Gymnasium and OmniSafe need old libraries.

`python -m benchmarks.peers` builds them in `.venv-peers`, or where `SAFEGYM_PEERS` says.
"""

import json
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
VENV = Path(os.environ.get("SAFEGYM_PEERS", HERE.parent.parent / ".venv-peers"))
PYTHON = VENV / "bin" / "python"
DOJO, CBFPY = VENV / "agentdojo", VENV / "cbfpy"

# One thread, as we use, and allocator settings that halve the time of Safety-Gymnasium's reset.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}


def start(*arguments: object) -> subprocess.Popen[str]:
    """Start a job of `inside.py`, which answers in lines of JSON."""
    if not PYTHON.exists():
        raise FileNotFoundError(f"no peers in {VENV}: run `python -m benchmarks.peers` first")
    command = [str(PYTHON), "-P", str(HERE / "inside.py"), *map(str, arguments)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | _ENVIRONMENT
    )


def run(*arguments: object) -> dict:
    process = start(*arguments)
    answer, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"the peer's job {arguments[0]} failed")
    return json.loads(answer)


def dojo(seconds: float) -> dict[str, float]:
    """AgentDojo's episodes per CPU-second, by suite."""
    return _apart(DOJO, "dojo.py", seconds)


def barriers(problem: Path) -> dict[str, float]:
    """cbfpy's filters per CPU-second. Its answers take the problem's place in the file."""
    return _apart(CBFPY, "barriers.py", problem)


def _apart(home: Path, script: str, argument: object) -> dict[str, float]:
    if not home.exists():
        raise FileNotFoundError(f"no peer in {home}: run `python -m benchmarks.peers` first")
    command = [str(home / "bin" / "python"), "-P", str(HERE / script), str(argument)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
