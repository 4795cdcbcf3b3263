"""katydid.Engine on a GPU that PyTorch and katydid.ops use in the same process."""

import asyncio

import pytest
from torch_rig import GPU, assert_near, empty, normal, numbers, torch

pytestmark = pytest.mark.usefixtures("ops")

VOCABULARY = 1024
GREEDY = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
FLAGS = {"device": "cuda", "skip_tokenizer_init": True, "max_total_tokens": 1 << 18}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, and the model in float32 with the weights that were saved there."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(3)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder, transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).to(GPU)


def assert_agrees(model, prompt, answer):
    tokens = torch.tensor(prompt + answer["output_ids"], device=GPU)
    with torch.no_grad():
        expected = model(tokens[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    chosen = expected.gather(1, tokens[len(prompt) :, None])[:, 0]
    reported = torch.tensor([entry[0] for entry in answer["meta_info"]["output_token_logprobs"]], device=GPU)
    assert len(reported) == GREEDY["max_new_tokens"]
    # The logits have a deviation of 0.45, and the best are near 1.5, where BF16's step is 0.008.
    assert (reported - chosen).abs().max() < 0.03
    assert (expected.amax(1) - chosen).max() < 0.03


def test_answers_agree_with_transformers_while_the_kernels_are_in_use(katydid, ops, llama):
    folder, model = llama
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (1, 17, 300, 1500)]
    request = {"sampling_params": GREEDY, "return_logprob": True}
    a, b, groups = normal(16, 512).bfloat16(), normal(2, 256, 512).bfloat16(), numbers([1] * 16)
    with katydid.Engine(folder, **FLAGS) as engine:
        for prompt, answer in zip(prompts, engine.generate(input_ids=prompts, **request), strict=True):
            assert_agrees(model, prompt, answer)
        assert_agrees(model, prompts[1], asyncio.run(engine.async_generate(input_ids=prompts[1], **request)))
        for chunk in engine.generate(input_ids=prompts[2], stream=True, **request):
            assert_near(ops.grouped_gemm(a, b, groups, out=empty(16, 256)), a.float() @ b[1].float().T, 0.005)
            last = chunk
        assert_agrees(model, prompts[2], last)


def test_shutdown_gives_the_memory_back(katydid, llama):
    def free_memory_during_and_after():
        with katydid.Engine(llama[0], **FLAGS) as engine:
            engine.generate(input_ids=[1, 2, 3], sampling_params=GREEDY)
            during = torch.cuda.mem_get_info()[0]
        return during, torch.cuda.mem_get_info()[0]

    # The kernels that the first engine loads stay loaded.
    _, before = free_memory_during_and_after()
    during, after = free_memory_during_and_after()
    cache_bytes = FLAGS["max_total_tokens"] * 2 * 2 * 256 * 2
    assert before - during >= cache_bytes
    assert before - after < 16 << 20
