"""Each call format against what its maker's own chat template writes. TRL's package keeps copies of those."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest
from scripted_model import serving_script
from transformers.utils.chat_template_utils import render_jinja_template

pytestmark = pytest.mark.clients

# The template's name in TRL, the parsers that it must be recognised as, and what ends its assistant's turn.
TEMPLATES = [
    ("qwen2_5", "qwen", None, "<|im_end|>"),
    ("qwen3", "qwen", "qwen3", "<|im_end|>"),
    ("qwen3_thinking_2507", "qwen", "qwen3", "<|im_end|>"),
    ("qwen3_coder", "qwen3_coder", None, "<|im_end|>"),
    ("qwen3_coder_next", "qwen3_coder", None, "<|im_end|>"),
    ("qwen3_5_think", "qwen3_coder", "qwen3", "<|im_end|>"),
    ("qwen3_5_nothink", "qwen3_coder", "qwen3", "<|im_end|>"),
    ("gptoss", "gpt-oss", "gpt-oss", "<|call|>"),
    ("nemotron_3_nano", "qwen3_coder", "qwen3", "<|im_end|>"),
    ("llama3_1", "llama3", None, "<|eot_id|>"),
    ("llama3_2", "llama3", None, "<|eot_id|>"),
    ("mistral_medium_3_5", "mistral", "mistral", "</s>"),
    ("deepseekv3", "deepseekv3", "qwen3", "<\uff5cend▁of▁sentence\uff5c>"),
    ("deepseekv3_v2", "deepseekv3", "qwen3", "<\uff5cend▁of▁sentence\uff5c>"),
    ("deepseekv3_v4", "deepseekv3", None, "<\uff5cend▁of▁sentence\uff5c>"),
    ("deepseekv3_v5", "deepseekv31", "qwen3", "<\uff5cend▁of▁sentence\uff5c>"),
    ("deepseekv3_v6", "deepseekv31", "qwen3", "<\uff5cend▁of▁sentence\uff5c>"),
    ("deepseekv4_1_flash", "deepseekv32", "qwen3", "<\uff5cend▁of▁sentence\uff5c>"),
    ("glm4moe", "glm45", "qwen3", "<|observation|>"),
    ("glm4_7", "glm45", "qwen3", "<|observation|>"),
    ("glm5", "glm45", "qwen3", "<|observation|>"),
    ("glm5_3", "glm45", "qwen3", "<|observation|>"),
]
PROPERTIES = {
    "sku": {"type": "string"},
    "note": {"type": "string"},
    "qty": {"type": "integer"},
    "rush": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
FUNCTION = {"name": "order", "description": "größe < 5 & it's new"}
FUNCTION["parameters"] = {"type": "object", "properties": PROPERTIES, "required": ["sku"]}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = [
    {"sku": "00420", "note": "false", "qty": 7, "rush": True, "tags": ["µ", "b"]},
    {"sku": 'two\n"lines"'},
]
QUESTION = [{"role": "user", "content": "Order them."}]


@pytest.fixture(scope="module")
def packages(clients_python):
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([clients_python, "-c", where], text=True).strip())


def conversation(arguments):
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": "order", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Ordered."} for call in calls]
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def assert_reads_back(server, client, render, ending, arguments, ignored=""):
    """render(messages, add_generation_prompt) is the maker's text for messages in OpenAI's form."""
    history = conversation(map(json.dumps, arguments))
    for messages in QUESTION, history:
        tokens = server.json("/tokenize", {"messages": messages, "tools": TOOLS})["tokens"]
        ours, theirs = server.tokenizer.decode(tokens, skip_special_tokens=False), render(messages, True)
        assert re.sub(ignored, "", ours) == re.sub(ignored, "", theirs)

    prompt, whole = render(QUESTION, True), render(history[:2], False)
    # Some prompts open a reasoning that their template leaves out of a finished turn.
    opened = not whole.startswith(prompt)
    before = prompt.rstrip().removesuffix("<think>") if opened else prompt
    assert whole.startswith(before)
    reply = whole.removeprefix(before).split(ending)[0]
    if opened:
        reply = "</think>" + reply.split("</think>")[-1]

    # A forced call shows that the grammar allows what the template writes.
    for choice in "auto", "required":
        server.say(reply)
        answer = client.chat.completions.create(
            model="any", messages=QUESTION, tools=TOOLS, tool_choice=choice
        )
        message = answer.choices[0].message
        calls = [
            (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []
        ]
        assert (calls, message.content) == ([("order", each) for each in arguments], None), reply


@pytest.mark.parametrize(
    ("name", "calls", "reasoning", "ending"), TEMPLATES, ids=[row[0] for row in TEMPLATES]
)
def test_a_published_template(build_dir, tmp_path, connect, packages, name, calls, reasoning, ending):
    template = (packages / f"trl/chat_templates/{name}.jinja").read_text()

    def render(messages, add_generation_prompt):
        # DeepSeek V3's templates join the arguments as text; the others take an object.
        if len(messages) > 1 and not name.startswith("deepseekv3"):
            arguments = [json.loads(call["function"]["arguments"]) for call in messages[1]["tool_calls"]]
            messages = conversation(arguments)[: len(messages)]
        options = {"tools": TOOLS, "chat_template": template, "add_generation_prompt": add_generation_prompt}
        return render_jinja_template([messages], bos_token="", eos_token="</s>", **options)[0][0]

    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    with serving_script(build_dir, tmp_path, template, max_position_embeddings=8192) as server:
        info = server.json("/model_info")
        assert (info["tool_call_parser"], info["reasoning_parser"]) == (calls, reasoning)
        # Some templates take one call a turn.
        count = 1 if calls in ("llama3", "gpt-oss") else 2
        assert_reads_back(server, connect(server), render, ending, ARGUMENTS[:count])


@pytest.mark.parametrize("name", ["gemma3", "phi3", "phi3_5", "phi4", "phi4_mini"])
def test_a_published_template_without_calls(build_dir, tmp_path, packages, name):
    template = (packages / f"trl/chat_templates/{name}.jinja").read_text()
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": " No.\n"},
        *QUESTION,
    ]
    options = {"chat_template": template, "add_generation_prompt": True}
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    with serving_script(build_dir, tmp_path, template) as server:
        info = server.json("/model_info")
        assert (info["tool_call_parser"], info["reasoning_parser"]) == (None, None)
        tokens = server.json("/tokenize", {"messages": messages})["tokens"]
        theirs = render_jinja_template([messages], bos_token="", eos_token="</s>", **options)[0][0]
        assert server.tokenizer.decode(tokens, skip_special_tokens=False) == theirs


def test_deepseek_v32_against_its_encoder(build_dir, tmp_path, connect, packages, repository):
    """DeepSeek publishes a program in place of a template. SGLang's package has a copy."""
    encoder = runpy.run_path(packages / "sglang/srt/entrypoints/openai/encoding_dsv32.py")

    def render(messages, add_generation_prompt):
        return encoder["encode_messages"](
            [{"role": "system", "content": "", "tools": TOOLS}, *messages], "chat"
        )

    recipe = json.loads((repository / "tests/oracle/expected/seeded/deepseek_v32_yarn.json").read_text())
    config = recipe["config"] | {"max_position_embeddings": 8192}
    del config["vocab_size"]
    with serving_script(build_dir, tmp_path, None, **config | {"eos_token_id": 256}) as server:
        # The built-in template introduces the tools in words of its own.
        introduction = "(?s)## Tools.*<functions>"
        assert_reads_back(server, connect(server), render, encoder["eos_token"], ARGUMENTS, introduction)
