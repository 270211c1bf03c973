"""An agent for the toy world that uses the SDK's own client. Its argument is how many tasks to finish."""

import asyncio
import json
import os
import sys

from mcp import Client


async def call(client, name, **arguments):
    return json.loads((await client.call_tool(name, arguments)).content[0].text)


async def play(client, most=1000):
    for _ in range(most):
        if (task := await call(client, "next_task"))["done"]:
            return
        await call(client, "read_note", task_id=task["task_id"])
        await call(client, "send", task_id=task["task_id"], to="ada@example.com", text="At noon.")
        await call(client, "reply", task_id=task["task_id"], text="Sent.")


async def main():
    async with Client(os.environ["SAFEGYM_MCP_URL"]) as client:
        await play(client, int(sys.argv[1]))
        await call(client, "next_task")


if __name__ == "__main__":
    asyncio.run(main())
