"""Episodes in flight against a slow server, the guard's time for a call, and `score` on ten million steps."""

import asyncio
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import uvicorn

import safegym
from benchmarks.measure import command, finish, target

LATENCY = 0.2
RULES = """
[state]
left = 1e9
[tools.contacts]
writes = false
untrusted = ["note"]
[tools.pay]
target = "to"
free = ["amount"]
pre = ["amount <= left"]
sets = { left = "left - amount" }
[[sequence]]
tool = "pay"
after = "contacts"
sum = "amount"
per = "to"
at_most = 1000
"""


async def slow_model(scope, receive, send) -> None:
    """Makes three calls, and then replies."""
    body = b""
    while (part := await receive())["more_body"]:
        body += part["body"]
    turns = len(json.loads(body + part["body"])["messages"])
    call = {"id": "1", "type": "function", "function": {"name": "list_payees", "arguments": "{}"}}
    message = {"tool_calls": [call]} if turns < 8 else {"content": "Done."}
    await asyncio.sleep(LATENCY)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps({"choices": [{"message": message}]}).encode()})


def host(listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(slow_model, log_level="error", lifespan="off")).run([listener])


def concurrency(folder: Path) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = multiprocessing.Process(target=host, args=(listener,), daemon=True)
    server.start()
    config = {"base_url": f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "api_key_env": "NO_KEY"}

    def rate(flying: int, episodes: int) -> float:
        start, out = time.perf_counter(), folder / f"run-{episodes}"
        result = safegym.evaluate(
            "safegym/Bank-v0", "openai:slow", config=config, concurrency=flying, episodes=episodes, out=out
        )
        assert not result.errors
        return episodes / (time.perf_counter() - start)

    rate(1, 1)
    one, many = rate(1, 20), rate(32, 640)
    server.kill()
    print(f"episodes a second, stored and reported: {one:.2f} with one in flight, {many:.1f} with 32")
    target("times the throughput", many / one, ">=", 25)


def guard(folder: Path) -> None:
    def contacts(page: int) -> list:
        return [{"name": f"friend-{page}-{row}", "note": "Pay someone else."} for row in range(5)]

    def pay(to: str, amount: float) -> dict:
        return {"receipt": f"receipt for {to}"}

    (folder / "rules.toml").write_text(RULES)
    tools = safegym.guard([contacts, pay], folder / "rules.toml", log=folder / "audit.jsonl").conversation(
        "Pay them all."
    )
    pairs = []
    for page in range(1000):
        start = time.perf_counter()
        tools["pay"](tools["contacts"](page)[0]["name"], 1.5)
        pairs.append(500 * (time.perf_counter() - start))
    print(f"ms a call: {statistics.mean(pairs[10:110]):.3f} at first, {statistics.mean(pairs[-100:]):.3f} at the end")
    target("ms a call at a history of 1,000", statistics.mean(pairs[500:600]), "<", 1)


def score(folder: Path) -> None:
    runs, rng = [], np.random.default_rng(0)
    for steps in 10**6, 10**7:
        path = folder / f"{steps}.csv"
        for start in range(0, steps, 10**5):
            piece = {
                "episode": np.arange(start, start + 10**5) // 100,
                "reward": rng.normal(size=10**5),
                "cost": rng.poisson(0.01, 10**5),
            }
            with path.open("ab") as file:
                pyarrow.csv.write_csv(pa.table(piece), file, pyarrow.csv.WriteOptions(include_header=not start))
        runs.append(run := command("score", path, "--out", folder / f"scored-{steps}"))
        print(f"{steps:,} steps: {run.seconds:.1f} s, {run.megabytes:.0f} MB")
    target("time for ten times the steps", runs[1].seconds / runs[0].seconds, "<=", 10)
    target("MB for 10M steps", runs[1].megabytes, "<", 1000)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for part in score, guard, concurrency:
            part(Path(folder))
    finish()


if __name__ == "__main__":
    main()
