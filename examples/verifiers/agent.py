"""Hands each episode to bridge.py, which runs verifiers in a Python environment of its own."""

import asyncio
import contextlib
import json
from pathlib import Path

SOCKET = Path(__file__).with_name("bridge.sock")


async def play(row, base_url):
    reader, writer = await asyncio.open_unix_connection(SOCKET)
    with contextlib.closing(writer):
        writer.write(json.dumps({"task": row["task"], "base_url": base_url}).encode() + b"\n")
        result = json.loads(await reader.read())
    if "error" in result:
        raise RuntimeError(result["error"])
    return result["rewards"]
