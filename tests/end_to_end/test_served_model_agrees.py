"""A trained checkpoint, served over HTTP, against transformers.

KATYDID_TEST_MODEL names the folder of the model (default: SmolLM2-135M-Instruct), KATYDID_BINARY the program
(default: the built one), and KATYDID_TEST_FLAGS adds flags such as "--device cuda". With the first two set,
this needs no network and no packages but pytest, torch and transformers. Use -s to see the errors.
"""

import os
import shlex

import pytest
from running_server import serving

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

NEW_TOKENS = 32
PROMPTS = [
    "The katydid is an insect that sings at night by rubbing its wings together. Farmers once said that",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Die Größe der Stadt: 1234567 Einwohner. 東京は日本の首都です。 In English, that means",
    "".join(
        f"In {1900 + 7 * row}, the town had {31 * row + 5} houses and {row} mills. " for row in range(12)
    ),
]


@pytest.fixture(scope="module")
def folder(request):
    return os.environ.get("KATYDID_TEST_MODEL") or request.getfixturevalue("smol")


@pytest.fixture(scope="module")
def choices(request, folder):
    """Our greedy reply to each prompt, with every position scored."""
    binary = os.environ.get("KATYDID_BINARY") or request.getfixturevalue("binary")
    body = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "echo": True}
    body |= {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
    with serving(binary, folder, *shlex.split(os.environ.get("KATYDID_TEST_FLAGS", ""))) as server:
        print(server.log())
        return server.json("/v1/completions", body)["choices"]


@pytest.fixture(scope="module")
def references(folder, choices):
    """For each choice, transformers' log-probabilities along our tokens, in FP32 and in BF16."""
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def score(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
        rows = [torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]]) for choice in choices]
        with torch.inference_mode():
            return [model(row.to(device)).logits[0, :-1].float().log_softmax(-1).cpu() for row in rows]

    return list(zip(score(torch.float32), score(torch.bfloat16), strict=True))


@pytest.mark.parametrize("part", ["prompt", "reply"])
def test_logprobs_err_at_most_twice_as_much_as_bfloat16(choices, references, part):
    our_errors, their_errors = [], []
    for choice, (exact, rounded) in zip(choices, references, strict=True):
        scores = choice["logprobs"]
        split = len(choice["prompt_token_ids"])
        for position in range(1, split) if part == "prompt" else range(split, split + NEW_TOKENS):
            ours = scores["top_logprobs"][position] | {
                scores["tokens"][position]: scores["token_logprobs"][position]
            }
            tokens = [int(name.removeprefix("token_id:")) for name in ours]
            our_errors.append(torch.tensor(list(ours.values())) - exact[position - 1, tokens])
            their_errors.append(rounded[position - 1, tokens] - exact[position - 1, tokens])
    for name, size in [
        ("RMS", lambda errors: errors.square().mean().sqrt()),
        ("largest", lambda errors: errors.abs().max()),
    ]:
        ours, theirs = size(torch.cat(our_errors)).item(), size(torch.cat(their_errors)).item()
        print(f"\n{part}, {name} error against FP32: ours {ours:.6f}, transformers in BF16 {theirs:.6f}")
        assert ours <= 2 * theirs


def test_greedy_text(folder, choices, references):
    """Each token is FP32's own choice, or ties with it to within twice BF16's error at that position."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    same = 0
    for prompt, choice, (exact, rounded) in zip(PROMPTS, choices, references, strict=True):
        prompt_ids, reply = choice["prompt_token_ids"], choice["token_ids"]
        assert prompt_ids == tokenizer.encode(prompt)
        assert len(reply) == NEW_TOKENS
        text = tokenizer.decode(
            prompt_ids + reply, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert choice["text"] == text
        for position, token in enumerate(reply, start=len(prompt_ids) - 1):
            likeliest = exact[position].topk(5).indices
            allowance = 2 * (rounded[position] - exact[position])[likeliest].abs().max()
            assert exact[position].max() - exact[position, token] <= allowance
            same += token == likeliest[0].item()
    print(f"\n{same} of {NEW_TOKENS * len(PROMPTS)} greedy tokens are those of transformers in FP32")
