"""Drafts on a trained model, as SGLang's flags and clients see them."""

import json

import pytest
from running_server import assert_fails_naming, serving

TEXT = "The tide came in at dawn, and the keeper counted eleven boats, four gulls and one red buoy."
REPEATING = f"{TEXT}\n{TEXT}\n"


@pytest.fixture(scope="module")
def drafting(binary, smol):
    flags = ["--device", "cpu", "--speculative-algorithm", "ngram", "--speculative-eagle-topk", "4"]
    flags += ["--speculative-num-draft-tokens", "6", "--speculative-ngram-max-bfs-breadth", "10"]
    with serving(binary, smol, *flags) as running:
        yield running


def generate(server, **sampling):
    sampling |= {"max_new_tokens": 40}
    return server.json("/generate", {"text": REPEATING, "sampling_params": sampling, "return_logprob": True})


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 0.5, "sampling_seed": 3, "frequency_penalty": 0.05},
        {"temperature": 0, "stop": "gulls a"},
        {"temperature": 0, "regex": "The tide [a-z ,]{40,60}!"},
    ],
)
def test_replies_are_those_without_drafts(server, drafting, sampling):
    plain, drafted = generate(server, **sampling), generate(drafting, **sampling)
    assert drafted["text"] == plain["text"]
    counts = drafted["meta_info"]
    assert counts["output_token_logprobs"] == plain["meta_info"]["output_token_logprobs"]
    assert 0 < counts["spec_num_correct_drafts"] <= counts["spec_num_proposed_drafts"]
    assert counts["spec_accept_length"] == counts["completion_tokens"] / counts["spec_verify_ct"]
    assert "spec_verify_ct" not in plain["meta_info"]


def test_the_server_reports_its_drafts(drafting):
    generate(drafting, temperature=0)
    assert drafting.metric("spec_accept_length") > 1.5
    assert 0.5 < drafting.metric("spec_accept_rate") <= 1
    info = drafting.json("/server_info")
    assert (info["speculative_algorithm"], info["speculative_num_draft_tokens"]) == ("NGRAM", 6)
    assert info["internal_states"][0]["avg_spec_accept_length"] > 1.5
    assert "drafts are chains" in drafting.log()


def test_the_benchmark_gives_the_accept_length(katydid, smol):
    sizes = ["--input-len", 8, "--output-len", 8, "--num-prompts", 1, "--device", "cpu", "--json"]
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'
    result = katydid("bench", "throughput", smol, *sizes, "--speculative-config", config)
    assert json.loads(result.stdout)["accept_length"] >= 1, result


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--speculative-algorithm", "DFLASH"], "--speculative-algorithm"),
        (["--speculative-algorithm", "EAGLE3"], "--speculative-draft-model-path"),
        (["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", "head"], "EAGLE3 is"),
        (["--speculative-algorithm", "NEXTN"], "multi-token prediction layer"),
        (["--speculative-accept-threshold-acc", "0.5"], "verification is exact"),
        (["--speculative-algorithm", "EAGLE3", "--speculative-config", '{"method": "ngram"}'], "both"),
        (["--speculative-config", '{"method": "medusa"}'], "method must be"),
    ],
)
def test_what_cannot_be_done_is_refused(katydid, smol, flags, named):
    assert_fails_naming(katydid("generate", smol, "Hi", "--device", "cpu", *flags), named)
