"""Continues several prompts at once.

python generate.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import katydid

prompts = ["The capital of France is", "Katydids sing by", "def fibonacci(n):"]

with katydid.Engine(model_path=sys.argv[1]) as engine:
    answers = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 16})

for prompt, answer in zip(prompts, answers, strict=True):
    print(prompt + answer["text"], end="\n\n")
