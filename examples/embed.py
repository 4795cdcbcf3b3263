"""Finds the text that is nearest in meaning to a question.

python embed.py sentence-transformers/all-MiniLM-L6-v2
"""

import math
import sys

import katydid

texts = ["Paris lies on the Seine.", "Katydids rub their wings together.", "Bread needs yeast."]

with katydid.Engine(model_path=sys.argv[1]) as engine:
    question = engine.embed("How do insects make sounds?")["embedding"]
    distances = [math.dist(question, answer["embedding"]) for answer in engine.embed(texts)]

print(texts[distances.index(min(distances))])
