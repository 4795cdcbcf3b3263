"""Asks a model one question and prints the answer as it is written, with asyncio.

python async_chat.py HuggingFaceTB/SmolLM2-135M-Instruct "Why do katydids sing?"
"""

import asyncio
import sys

import katydid


async def ask(engine: katydid.Engine, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    async for chunk in await engine.async_chat(
        messages, {"temperature": 0, "max_new_tokens": 200}, stream=True
    ):
        print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
    print()


with katydid.Engine(model_path=sys.argv[1]) as engine:
    asyncio.run(ask(engine, sys.argv[2]))
