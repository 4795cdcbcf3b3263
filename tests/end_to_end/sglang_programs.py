"""Runs programs in SGLang's language on the server at the first argument, and prints JSON."""

import json
import sys

import sglang as sgl


@sgl.function
def continuation(s, prompt):
    s += prompt + sgl.gen("text", max_tokens=8, temperature=0)


@sgl.function
def capital(s, country):
    s += f"The capital of {country} is" + sgl.select("city", [" Berlin", " Paris", " Rome"])


@sgl.function
def forked(s):
    s += "Here are some facts. "
    branches = s.fork(2)
    for branch, prompt in zip(branches, ["Grass is", "Snow is"], strict=True):
        branch += prompt + sgl.gen("text", max_tokens=8, temperature=0)
    s.set_var("texts", [branch["text"] for branch in branches])


@sgl.function
def constrained(s):
    s += "The address of the router is " + sgl.gen("address", regex=r"(\d{1,3}\.){3}\d{1,3}", temperature=0)
    s += ". The number of its ports is " + sgl.gen("ports", dtype=int, max_tokens=8, temperature=0)


sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
fixed = constrained.run()
results = {
    "gen": continuation.run("Once upon a time")["text"],
    "streamed": list(continuation.run("Once upon a time", stream=True).text_iter("text")),
    "select": [state["city"] for state in capital.run_batch([{"country": "France"}, {"country": "Italy"}])],
    "fork": forked.run()["texts"],
    "regex": fixed["address"],
    "int": fixed["ports"],
}
print(json.dumps(results))
