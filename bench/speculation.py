"""Times a trained chat model with drafts and without, on a text to copy and edit and on fresh prose.

    python3 bench/speculation.py KATYDID MODEL --speculative-algorithm NGRAM [other flags of serve]

Two servers take each request in turn, and must give the same reply if they are deterministic. A time is the
least of several, prompt included.
"""

import argparse
import contextlib
import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

CODE = '''def summarize_orders(orders, tax_rate):
    """Return the totals of a list of orders, by customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["quantity"] * order["unit_price"]
        if order.get("coupon"):
            amount -= min(order["coupon"], amount)
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "total": round(value, 2)} for name, value in ranked]
'''
EDIT = f"Add type hints to this function.\n\n```python\n{CODE}```"
PROSE = "Write a long story about a lighthouse keeper who finds a letter from her grandfather."
TASKS: dict[str, tuple[str, dict[str, float]]] = {
    "copy and edit, greedy": (EDIT, {"temperature": 0}),
    "prose, greedy": (PROSE, {"temperature": 0}),
    "prose, temperature 0.8": (PROSE, {"temperature": 0.8, "sampling_seed": 1}),
}
REPLY_TOKENS = 220


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    flags = ["--port", "0", "--disable-radix-cache", "--disable-log-stats"]
    with subprocess.Popen(command + flags, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            log = ""
            for line in server.stderr:
                log += line
                if address := re.search(r"serving .* at (http\S+)", line):
                    yield address[1]
                    return
            raise SystemExit(log)
        finally:
            server.kill()


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def compare(servers: list[str], text: str, sampling: dict[str, Any], runs: int) -> str:
    prompt = post(f"{servers[0]}/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]
    body = {"input_ids": prompt, "sampling_params": sampling | {"max_new_tokens": REPLY_TOKENS}}
    seconds = [float("inf")] * 2
    replies: list[Any] = [None] * 2
    for _ in range(runs):
        for index, server in enumerate(servers):
            start = time.monotonic()
            replies[index] = post(f"{server}/generate", body)
            seconds[index] = min(seconds[index], time.monotonic() - start)
    counts = replies[1]["meta_info"]
    accepted, drafted = (counts.get(f"spec_num_{kind}_drafts", 0) for kind in ("correct", "proposed"))
    same = replies[0]["output_ids"] == replies[1]["output_ids"]
    return (
        f"{counts['completion_tokens']} tokens, {seconds[0]:.3f} s without and {seconds[1]:.3f} s with: "
        f"{seconds[0] / seconds[1]:.2f} times as fast; {counts.get('spec_accept_length', 1):.2f} tokens a "
        f"step, {accepted} of {drafted} drafts accepted; {'the same reply' if same else 'REPLIES DIFFER'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("katydid")
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--speculative-algorithm", required=True)
    parser.add_argument("--speculative-draft-model-path", default="")
    arguments, flags = parser.parse_known_args()
    plain = [arguments.katydid, "serve", arguments.model, *flags]
    drafts = ["--speculative-algorithm", arguments.speculative_algorithm]
    if arguments.speculative_draft_model_path:
        drafts += ["--speculative-draft-model-path", arguments.speculative_draft_model_path]
    with serving(plain) as without, serving(plain + drafts) as with_drafts:
        for name, (text, sampling) in TASKS.items():
            print(f"{name}: {compare([without, with_drafts], text, sampling, arguments.runs)}", flush=True)


if __name__ == "__main__":
    main()
