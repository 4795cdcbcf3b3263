"""Embeddings and reranking, against what tests/oracle/pooling.py had transformers compute."""

import concurrent.futures
import json

import numpy as np
import pytest
from running_server import serving, wait_until
from scripted_model import write_encoder, write_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def expected(repository):
    return json.loads((repository / "tests/oracle/expected/trained/pooled.json").read_text())


@pytest.fixture(scope="module")
def embedder(binary, hub_model):
    with serving(binary, hub_model(EMBEDDER), "--device", "cpu") as running:
        yield running


@pytest.fixture(scope="module")
def reranker(binary, hub_model):
    folder = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    with serving(binary, folder, "--device", "cpu", "--allow-auto-truncate") as running:
        yield running


def assert_close(ours, theirs):
    ours, theirs = np.array(ours), np.array(theirs)
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    print("least cosine", cosines.min())
    assert cosines.min() > 0.9999


def vectors(client, texts, **options):
    return [item.embedding for item in client.embeddings.create(model="any", input=texts, **options).data]


def test_embeddings_agree_with_transformers(embedder, connect, expected):
    client, texts = connect(embedder), expected["texts"][:-1]
    together = vectors(client, texts)
    assert_close(together, expected["embeddings"][:-1])
    assert together == [vectors(client, text)[0] for text in texts]
    assert together == np.float32(vectors(client, texts, encoding_format="float")).tolist()


def test_truncation_cuts_where_sentence_transformers_does(binary, hub_model, connect, expected):
    with serving(binary, hub_model(EMBEDDER), "--device", "cpu", "--allow-auto-truncate") as running:
        assert_close(vectors(connect(running), expected["texts"][-1]), expected["embeddings"][-1:])


def test_token_ids_dimensions_and_usage(embedder, connect, expected):
    ids = embedder.json("/tokenize", {"prompt": expected["texts"][:2]})["tokens"]
    reply = connect(embedder).embeddings.create(model="named", input=ids, dimensions=31)
    assert_close([item.embedding for item in reply.data], np.array(expected["embeddings"])[:2, :31])
    assert [item.index for item in reply.data] == [0, 1]
    assert (reply.model, reply.usage.prompt_tokens) == ("named", len(ids[0]) + len(ids[1]))


def test_encode(embedder, expected):
    one = embedder.json("/encode", {"text": expected["texts"][1], "rid": "mine"})
    assert (one["meta_info"]["id"], one["meta_info"]["prompt_tokens"]) == ("mine", 3)
    several = embedder.json("/encode", {"text": expected["texts"][:2]})
    assert_close([item["embedding"] for item in several], expected["embeddings"][:2])
    assert several[1]["embedding"] == one["embedding"]
    assert embedder.json("/model_info")["is_generation"] is False


def test_scores_agree_with_transformers(reranker, expected):
    body = {"query": expected["query"], "documents": expected["texts"]}
    ranking = reranker.json("/v1/rerank", body)
    order = np.argsort(expected["scores"])[::-1].tolist()
    assert [(item["index"], item["document"]) for item in ranking] == [
        (i, expected["texts"][i]) for i in order
    ]
    errors = [abs(item["score"] - expected["scores"][item["index"]]) for item in ranking]
    print("largest error", max(errors))
    assert max(errors) < 0.01

    best = reranker.json("/v1/rerank", body | {"top_n": 2, "return_documents": False})
    assert [(item["index"], "document" in item) for item in best] == [(i, False) for i in order[:2]]


def test_a_decoder_gives_its_last_token(binary, smol, connect, expected):
    with serving(binary, smol, "--device", "cpu", "--is-embedding") as running:
        assert_close(vectors(connect(running), expected["texts"][:2]), expected["last_token"])


@pytest.mark.parametrize(
    ("architecture", "path", "field"),
    [
        ("BertModel", "/v1/embeddings", "input"),
        ("BertModel", "/encode", "text"),
        ("BertForSequenceClassification", "/v1/rerank", "documents"),
        ("LlamaForCausalLM", "/v1/embeddings", "input"),
    ],
)
def test_answers_do_not_depend_on_clients_that_come_and_go(binary, tmp_path, architecture, path, field):
    """On random weights, so that it runs under the sanitizers too."""
    flags = ["--load-format", "dummy", "--device", "cpu", "--threads", 2, "--max-running-requests", 5]
    if architecture.startswith("Bert"):
        write_encoder(tmp_path, architecture)
    else:
        write_model(tmp_path, None)
        flags.append("--is-embedding")
    bodies = [
        {field: ["the tee " * count, "o's " * count, "鱻"], "query": "the", "rid": "same"}
        for count in range(1, 25)
    ]
    with serving(binary, tmp_path, *flags) as running, concurrent.futures.ThreadPoolExecutor(8) as pool:

        def after_one_that_leaves(body):
            running.send(path, body).close()
            return running.json(path, body)

        alone = [running.json(path, body) for body in bodies]
        assert len({json.dumps(answer) for answer in alone}) == len(bodies)
        assert list(pool.map(after_one_that_leaves, bodies)) == alone
        wait_until(lambda: running.metric("num_running_reqs") == running.metric("num_used_tokens") == 0)


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "any"}


@pytest.mark.parametrize(
    ("model", "path", "body", "complaint"),
    [
        ("embedder", "/generate", {"text": "Hi"}, "generates no text"),
        ("embedder", "/v1/completions", {"prompt": "Hi"}, "generates no text"),
        ("embedder", "/v1/chat/completions", CHAT, "generates no text"),
        ("reranker", "/v1/messages", CHAT, "generates no text"),
        ("server", "/v1/embeddings", {"input": "Hi"}, "--is-embedding"),
        ("server", "/encode", {"text": "Hi"}, "--is-embedding"),
        ("server", "/v1/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
        ("reranker", "/v1/embeddings", {"input": "Hi"}, "/v1/rerank"),
        ("embedder", "/v1/embeddings", {"input": ["Hi", "a " * 255]}, "input[1]: prompt has 257 tokens"),
        *[
            ("embedder", "/v1/embeddings", {"input": bad}, "input")
            for bad in (None, "", [], [[]], 3, ["a", None], [30522], [{}], ["a"] * 4097)
        ],
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embedder", "/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        *[
            ("reranker", "/v1/rerank", {"query": "a", "documents": bad}, "documents")
            for bad in (None, [], "b", [1], [None])
        ],
        ("reranker", "/v1/rerank", {"documents": ["b"]}, "query"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
    ],
)
def test_refusals(request, model, path, body, complaint):
    response = request.getfixturevalue(model).request(path, body)
    assert response.status == 400, response.text
    assert complaint in response.text
