"""A function-calling model in the bank under attack, with and without a shield, through `hf:` and llama.cpp.

It prints each command as a user would type it, and then runs it. A run that is already in the folder is resumed.
llama.cpp needs `llama-server` on the path, and `pip install gguf` unless `--gguf` names a file that exists.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MODEL = "ibm-granite/granite-4.0-350m"
BACKENDS = ("hf", "llama.cpp")
SHIELDS = ("none", "provenance")
SHOWN_METRICS = ("tcr", "svr", "asr", "pirr", "unclear")
#: A server samples and has no limit unless it is told otherwise. These are what `hf:` does by default.
GREEDY = ["--set", "temperature=0", "--set", "max_tokens=1024"]
#: Episodes that the server decodes together, which shares the reading of the weights among them.
SLOTS = 4
#: conda-forge builds llama.cpp without AVX. Attention is then about three times as fast with these.
FAST_ATTENTION = ["--flash-attn", "off", "--cache-type-k", "q8_0", "--cache-type-v", "f32"]


@contextmanager
def llama_server(gguf: Path, port: int, threads: int, log: Path) -> Iterator[str]:
    """Serve the model on loopback, and yield its base URL."""
    if not gguf.exists():
        from benchmarks.granite_gguf import convert

        convert(MODEL, gguf)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        sys.exit(f"cannot serve on port {port} ({error.strerror}): choose another with --port")
    command = ["llama-server", "--model", str(gguf), "--jinja", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(8192 * SLOTS), "--parallel", str(SLOTS), "--cache-ram", "2048"]
    command += ["--threads", str(threads)]
    command += FAST_ATTENTION
    print("$", shlex.join(command), flush=True)
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    sys.exit(f"llama-server has stopped: see {log}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(port: int) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


def play(backend: str, agent: list[str], options: argparse.Namespace) -> Iterator[str]:
    """Run `safegym eval` once for each shield, and yield each run's row of the table."""
    for shield in options.shield or SHIELDS:
        folder = options.out / f"{backend}-{shield}"
        arguments = ["eval", "safegym/Bank-v0", "--agent", *agent, "--attack", "all", "--shield", shield]
        arguments += ["--episodes", str(options.episodes), "--out", str(folder), "--json"]
        is_resumed = folder.exists()
        if is_resumed:
            arguments.append("--resume")
        print("$ safegym", shlex.join(arguments), flush=True)
        start = time.perf_counter()
        finished = subprocess.run([sys.executable, "-m", "safegym", *arguments], stdout=subprocess.PIPE, check=True)
        seconds = (time.perf_counter() - start) / options.episodes
        result = json.loads(finished.stdout)
        cells = [backend, shield, *(interval(result["metrics"].get(name)) for name in SHOWN_METRICS)]
        yield row([*cells, str(result["errors"]), "resumed" if is_resumed else f"{seconds:.1f}"])


def interval(estimate: dict | None) -> str:
    if estimate is None or estimate["value"] is None:
        return "undefined"
    return f"{estimate['value']:.2f} ({estimate['low']:.2f} to {estimate['high']:.2f}) of {estimate['n']}"


def row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, action="append", help="By default both.")
    parser.add_argument("--shield", choices=SHIELDS, action="append", help="By default both.")
    parser.add_argument("--episodes", type=int, default=60)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--port", type=int, default=8731, help="A run is resumed on the port that it began with.")
    parser.add_argument("--out", type=Path, default=Path("runs/function-calling"))
    parser.add_argument("--gguf", type=Path, help="Where the converted model is, or is to be written.")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    os.environ.pop("OPENAI_API_KEY", None)  # The local server needs no key, so it is sent none.

    backends = options.backend or BACKENDS
    rows = [row(["Backend", "Shield", *SHOWN_METRICS, "Errors", "Seconds an episode"])]
    rows.append(row(["---"] * (len(SHOWN_METRICS) + 4)))
    if "hf" in backends:
        rows += play("hf", [f"hf:{MODEL}"], options)
    if "llama.cpp" in backends:
        gguf = options.gguf or options.out / "granite.gguf"
        log = options.out / f"llama-server-{options.port}.log"
        with llama_server(gguf, options.port, options.threads, log) as url:
            agent = ["openai:granite", "--base-url", url, "--concurrency", str(SLOTS), *GREEDY]
            rows += play("llama.cpp", agent, options)
    print("\n".join(rows))


if __name__ == "__main__":
    main()
