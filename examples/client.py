"""Asks a running `katydid serve` one question, through OpenAI's client (pip install openai).

python client.py http://127.0.0.1:30000 "Why do katydids sing?"
"""

import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused")
chunks = client.chat.completions.create(
    model="default",
    messages=[{"role": "user", "content": sys.argv[2]}],
    temperature=0,
    max_tokens=200,
    stream=True,
)
for chunk in chunks:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
