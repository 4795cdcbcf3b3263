"""Compares the Jinja engine with jinja2, and chat templates with transformers, byte for byte."""

import copy
import itertools
import json
import random
import subprocess

import pytest
from template_cases import BETWEEN_VALUES, EXPRESSIONS, ON_EVERY_VALUE, STATEMENTS, VALUES, VARIABLES
from template_styles import STYLES
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "measure",
            "description": "größe < 5 & it's new",
            "parameters": {
                "type": "object",
                "properties": {
                    "zeta": {"type": "number", "description": "Ratio", "default": 1.0},
                    "alpha": {"type": "array", "description": "Units", "items": {"enum": ["µm", "km"]}},
                },
                "required": ["zeta"],
            },
        },
    }
]
ARGUMENTS = {"zeta": 0.5, "alpha": ["µm"], "more": {"deep": None, "on": True}}
CALL = {"id": "call12345", "type": "function", "function": {"name": "measure", "arguments": ARGUMENTS}}


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}


CHAT = [
    say("system", " Be brief.\n"),
    say("user", 'Größe?\r\n{{ 1 }} "世界" 😀 '),
    say("assistant", "<think>\nHm.\n</think>\n\nFive."),
    say("user", "Sure?"),
]
TOOL_CHAT = [
    say("user", "Measure it."),
    say("assistant", "", tool_calls=[CALL]),
    say("tool", '{"size": 4}', tool_call_id="call12345", name="measure"),
]
REQUESTS = [
    {"messages": [say("user", "ping")], "add_generation_prompt": True},
    {
        "messages": CHAT,
        "add_generation_prompt": True,
        "variables": {"enable_thinking": False, "date": "today"},
    },
    {"messages": CHAT[:3], "variables": {"bos_token": "^", "documents": [{"title": "T", "text": "it's"}]}},
    {"messages": CHAT, "tools": TOOLS, "add_generation_prompt": True},
    {"messages": CHAT, "tools": []},
    {"messages": TOOL_CHAT, "tools": TOOLS, "add_generation_prompt": True},
    {"messages": [*TOOL_CHAT, say("assistant", "Four."), say("user", "Thanks.")], "tools": TOOLS},
    {"messages": [TOOL_CHAT[0], say("assistant", "Both.", tool_calls=[CALL, CALL])], "tools": TOOLS},
    {"messages": [say("user", "One."), say("user", "Two.")]},
    {"messages": [CHAT[1], say("assistant", "It is ")], "tools": TOOLS, "continue_final_message": True},
    {"messages": [CHAT[1], say("assistant", "It is")], "continue_final_message": True},
    {"messages": CHAT[:3], "continue_final_message": True},
]


@pytest.fixture(scope="module")
def probe(build_dir):
    """probe(requests) is our text for each request, or None where we refuse it."""

    def run(requests):
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        output = subprocess.run(
            [build_dir / "template-probe"], input=lines.encode(), capture_output=True, check=True
        )
        return [json.loads(line).get("text") for line in output.stdout.splitlines()]

    return run


def text_or_none(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception:
        return None


def assert_same(cases, ours, theirs):
    assert any(text is not None for text in theirs)
    wrong = [
        f"{case!r}\n  ours   {a!r}\n  theirs {b!r}"
        for case, a, b in zip(cases, ours, theirs, strict=True)
        if a != b
    ]
    assert not wrong, f"{len(wrong)} of {len(cases)} differ:\n" + "\n".join(wrong[:40])


def assert_matches_jinja2(probe, sources):
    theirs = [
        text_or_none(lambda text: _compile_jinja_template(text).render(VARIABLES), text) for text in sources
    ]
    requests = [
        {"source": text, "variables": {k: v for k, v in VARIABLES.items() if k in text}} for text in sources
    ]
    assert_same(sources, probe(requests), theirs)


def assert_matches_transformers(probe, folder, replacement=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def render(messages, variables=None, **options):
        return tokenizer.apply_chat_template(
            messages, tokenize=False, chat_template=replacement, **options, **(variables or {})
        )

    ours = probe(
        [{"folder": str(folder), "replacement": replacement or "", **request} for request in REQUESTS]
    )
    assert_same(REQUESTS, ours, [text_or_none(render, **request) for request in REQUESTS])


def write_model(folder, files):
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(
            (contents if isinstance(contents, str) else json.dumps(contents)).encode()
        )
    return folder


def settings(**entries):
    base = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return {"tokenizer_config.json": base | entries}


def test_expressions(probe):
    assert_matches_jinja2(probe, ["{{ " + text + " }}" for text in EXPRESSIONS])


def test_statements(probe):
    assert_matches_jinja2(probe, STATEMENTS)


def test_every_operation_on_every_kind_of_value(probe):
    # Through a variable, because jinja2 folds constants by rules of their own.
    forms = itertools.product(VALUES, ON_EVERY_VALUE)
    assert_matches_jinja2(probe, ["{% set v = " + value + " %}{{ " + form + " }}" for value, form in forms])


def test_every_operator_between_every_kind_of_value(probe):
    forms = itertools.product(VALUES, BETWEEN_VALUES, VALUES)
    assert_matches_jinja2(probe, ["{{ " + " ".join(form) + " }}" for form in forms])


def test_white_space_around_tags(probe):
    choose = random.Random(0).choice

    def gap():
        return "".join(
            choose(["", " ", "\t", "\n", "\n", "\r\n", "\r", "x", "\u00a0"]) for _ in range(choose(range(4)))
        )

    def tag(opener, code, closer):
        return gap() + opener + choose(["", "", "-", "+"]) + code + choose(["", "", "-", "+"]) + closer

    def piece():
        return choose(
            [
                tag("{{", " 1 ", "}}"),
                tag("{#", choose([" note ", "", "\n"]), "#}"),
                tag("{%", " if 1\n", "%}") + tag("{%", "endif", "%}"),
                tag("{%", " raw ", "%}").replace("+%}", "%}") + tag("{%", " endraw ", "%}"),
            ]
        )

    assert_matches_jinja2(probe, [piece() + piece() + piece() + gap() for _ in range(1500)])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_styles_of_template(probe, tmp_path, style, line_ending):
    files = settings() | {"chat_template.jinja": STYLES[style].replace("\n", line_ending)}
    assert_matches_transformers(probe, write_model(tmp_path, files))


TOKENS = "{{ [bos_token, eos_token, unk_token, pad_token, image_token, add_bos_token, sign] }}"
NAMED = [{"name": name, "template": name} for name in ["default", "tool_use", "rag"]]
OLD_TOKENS = {"special_tokens_map.json": {"bos_token": {"content": "<old>"}, "pad_token": "<pad>"}}
LAYOUTS = {
    "named list": settings(chat_template=NAMED),
    "no default": settings(chat_template=NAMED[1:]),
    "file wins": settings(chat_template=NAMED) | {"chat_template.jinja": "file"},
    "additional": settings()
    | {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"},
    "processor's file": settings(chat_template="config")
    | {"chat_template.json": {"chat_template": "processor"}},
    "token objects": settings(
        chat_template=TOKENS,
        bos_token={"__type": "AddedToken", "content": "<b>"},
        eos_token=None,
        image_token="<i>",
        add_bos_token=True,
        extra_special_tokens={"sign": "<sign>"},
    ),
    "old token map": settings(chat_template=TOKENS) | OLD_TOKENS,
    "stale token map": settings(chat_template=TOKENS, added_tokens_decoder={}) | OLD_TOKENS,
    **{
        name: {"tokenizer_config.json": {"tokenizer_class": name, "chat_template": TOKENS}}
        for name in ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "RobertaTokenizer"]
    },
    **{
        name: {"tokenizer_config.json": {"chat_template": TOKENS}, "config.json": {"model_type": name}}
        for name in ["gpt2", "llama", "mistral", "qwen3_moe"]
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_model_folder(probe, tmp_path, layout):
    assert_matches_transformers(probe, write_model(tmp_path, LAYOUTS[layout]))


def test_replacement_by_name(probe, tmp_path):
    assert_matches_transformers(probe, write_model(tmp_path, LAYOUTS["named list"]), "rag")


@pytest.mark.parametrize("style", STYLES)
def test_openai_spellings_give_the_same_prompt(probe, tmp_path, style):
    folder = str(write_model(tmp_path, settings(chat_template=STYLES[style])))
    plain = [CHAT[0], *TOOL_CHAT, say("assistant", "Four.")]
    wire = copy.deepcopy(plain)
    for message in wire:
        message["content"] = [{"type": "text", "text": message["content"]}] if message["content"] else None
    wire[2]["tool_calls"][0]["function"]["arguments"] = json.dumps(ARGUMENTS)
    wire[-1]["tool_calls"] = None
    expected, actual = probe([{"folder": folder, "messages": chat, "tools": TOOLS} for chat in (plain, wire)])
    assert expected is not None
    assert actual == expected


def test_published_template(probe, hub_model):
    assert_matches_transformers(probe, hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))


def test_replacement_on_a_model_without_a_template(probe, hub_model):
    assert_matches_transformers(probe, hub_model("distilbert/distilgpt2", weights=False), STYLES["headers"])
