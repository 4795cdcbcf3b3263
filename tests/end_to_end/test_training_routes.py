"""What a training loop asks of a server: new weights, and the scores of given tokens."""

import json

import pytest
from running_server import serving

GREEDY = {"text": "The capital of France is", "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
SCORED = GREEDY | {"return_logprob": True}


@pytest.fixture
def louder_smol(smol, tmp_path):
    """The model with the gain of its last norm doubled, which doubles every logit."""
    for file in smol.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    data = bytearray((smol / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    begin, end = json.loads(data[8:start])["model.norm.weight"]["data_offsets"]
    for offset in range(start + begin, start + end, 2):
        doubled = int.from_bytes(data[offset : offset + 2], "little") + (1 << 7)  # BF16's exponent
        data[offset : offset + 2] = doubled.to_bytes(2, "little")
    (tmp_path / "model.safetensors").write_bytes(data)
    return tmp_path


def test_update_weights_from_disk(binary, smol, louder_smol, edited_smol):
    with serving(binary, smol, "--device", "cpu") as server:

        def lead_and_version():
            meta = server.json("/generate", SCORED | {"top_logprobs_num": 2})["meta_info"]
            best, second = meta["output_top_logprobs"][0]
            return best[0] - second[0], meta["weight_version"]

        lead, version = lead_and_version()
        for bad in (None, str(louder_smol / "absent"), str(edited_smol(config={"rope_theta": 5}))):
            response = server.request("/update_weights_from_disk", {"model_path": bad, "weight_version": "x"})
            assert (response.status, json.loads(response.text)["success"]) == (400, False)
        assert lead_and_version() == (lead, version)

        update = {"model_path": str(louder_smol), "weight_version": "7"}
        assert server.request("/update_weights_from_disk", update, {"Origin": "null"}).status == 403
        assert server.json("/update_weights_from_disk", update)["success"] is True
        assert lead_and_version() == (pytest.approx(2 * lead, abs=1e-4), "7")
        assert update.items() <= server.json("/model_info").items()


def test_token_ids_logprob(server):
    body = SCORED | {"logprob_start_len": 0}
    top = server.json("/generate", body | {"top_logprobs_num": 3})["meta_info"]
    ids = [
        token
        for side in ("input", "output")
        for row in top[f"{side}_top_logprobs"]
        for _, token, _ in row or []
    ]
    meta = server.json("/generate", body | {"token_ids_logprob": ids})["meta_info"]
    assert meta["input_token_ids_logprobs"][0] is None
    for side, first in (("input", 1), ("output", 0)):
        rows = meta[f"{side}_token_ids_logprobs"][first:]
        for best, listed in zip(top[f"{side}_top_logprobs"][first:], rows, strict=True):
            assert [token for _, token, _ in listed] == ids
            assert [listed[ids.index(token)][0] for _, token, _ in best] == pytest.approx(
                [score for score, _, _ in best], abs=1e-5
            )

    batch = SCORED | {"text": ["a", "b"]}
    for given, wanted in (([5, 6], [[5, 6], [5, 6]]), ([[5], [6, 7]], [[5], [6, 7]])):
        replies = server.json("/generate", batch | {"token_ids_logprob": given})
        assert [
            [t for _, t, _ in reply["meta_info"]["output_token_ids_logprobs"][0]] for reply in replies
        ] == wanted
