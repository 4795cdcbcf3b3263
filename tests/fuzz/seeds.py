"""Writes one fuzzer's seeds, dictionary and fixed files, out of the cases that the tests already have.

Usage: seeds.py TARGET FOLDER. The head of each fuzzer's source says what its inputs hold.
"""

import ast
import contextlib
import importlib
import itertools
import json
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests/text"), str(ROOT / "tests/end_to_end")]

LITERAL = re.compile(r'R"(\w*)\((.*?)\)\1"|"((?:[^"\\\n]|\\.)*)"|\'(?:[^\'\\]|\\.)\'|//[^\n]*', re.DOTALL)


def literals(*patterns):
    """The strings in these C++ files, with adjacent ones joined as the compiler joins them."""
    found = []
    for path in sorted(itertools.chain.from_iterable(map(ROOT.glob, patterns))):
        source, end = path.read_text(), 0
        for match in LITERAL.finditer(source):
            if match[2] is None and match[3] is None:
                continue
            text = match[2] if match[3] is None else unescaped(match[3])
            found.append((found.pop() if end and source[end : match.start()].isspace() else "") + text)
            end = match.end()
    return list(dict.fromkeys(found))


def unescaped(text):
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "t": "\t", "r": "\r"}.get(match[1], match[1]), text)


def words(*patterns):
    return [word for text in literals(*patterns) for word in [text, *text.split()]]


def joined(*sections):
    texts = [part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in sections]
    return "\x1e".join(texts)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def safetensors(folder):
    def tensor(dtype, shape, start, end):
        return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}

    data = "0123456789ab"
    first = {
        "__metadata__": {"format": "pt"},
        "x": tensor("BF16", [2, 2], 0, 8),
        "y": tensor("F32", [], 8, 12),
    }
    second = {"z": tensor("F6_E2M3", [4, 4], 0, 12), "empty": tensor("F16", [0, 3], 12, 12)}
    index = {"weight_map": {"x": "a", "y": "a", "z": "b"}}
    seeds = [
        joined(first, data),
        joined(second, data),
        joined(first, data, index, second),
        "\2" + "\0" * 7 + "{}",
    ]
    seeds += [
        joined(text, data[:8]) for text in literals("tests/checkpoint/safetensors_test.cc") if "{" in text
    ]
    return seeds, words("src/checkpoint/safetensors.cc", "src/checkpoint/weight_files.cc")


def small_tokenizer(pipeline):
    import test_tokenizer as cases
    from tokenizers import Tokenizer, models, trainers

    tokenizer = Tokenizer(models.BPE(**pipeline.get("model", {})))
    for stage in pipeline.keys() - {"model"}:
        setattr(tokenizer, stage, pipeline[stage])
    special = [*cases.SPECIAL_TOKENS]
    trainer = trainers.BpeTrainer(vocab_size=24, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(["the tee 12 é's the"], trainer)
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    for token in ["<0x0A>", "<0xC3>", "<0xB6>"]:
        vocabulary[token] = len(vocabulary)
    return saved


def lossless_tokenizer(family):
    import test_tokenizer as cases

    saved = json.loads(cases.train(cases.FAMILIES[family]).to_str())
    saved["added_tokens"] = [
        token for token in saved["added_tokens"] if token["content"] in cases.SPECIAL_TOKENS
    ]
    return saved


def tokenizer(folder):
    import test_tokenizer as cases
    from scripted_model import word_piece_tokenizer

    for family in ["llama3", "tekken", "deepseek", "falcon", "mistral"]:
        kind = "sentence_piece" if family == "mistral" else "byte_level"
        write_json(folder / kind / family / "tokenizer.json", lossless_tokenizer(family))

    text = "the<s> tee's 12\n ö <left> e\u0301 quick <right> 鱻"
    seeds = cases.mixed_texts(100, cases.SPECIAL_TOKENS)[:100]
    seeds += [joined(text, small_tokenizer(steps)) for steps in (cases.FAMILIES | cases.STEPS).values()]
    for expression in cases.test_regex_dialect.pytestmark[0].args[1]:
        seeds.append(joined(text, small_tokenizer({"pre_tokenizer": cases.split(expression)})))
    seeds.append(joined(text, word_piece_tokenizer()))
    plain = small_tokenizer(cases.FAMILIES["llama2"])
    added = [token.__getstate__() for token in cases.ADDED_TOKENS]
    seeds.append(joined(text, plain | {"added_tokens": added}))
    for files in cases.CONFIGS.values():
        names = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
        seeds.append(joined(text, plain, *(files.get(name, "") for name in names)))
    syntax = (
        r"(?= (?! (?<= (?<! (?> (?i) (?x) (?<n> \K \G \A \z \Z \R \X \C \1 \k<n> \g<0> [[:alpha:]] {2,} *? ++"
    )
    return seeds, words("src/text/tokenizer/*.cc") + cases.PHRASES + cases.SPACES + syntax.split()


def template(folder):
    import template_cases as cases
    from template_styles import STYLES
    from test_chat_template import REQUESTS

    write_json(folder / "variables.json", cases.VARIABLES)
    operations = zip(itertools.cycle(cases.VALUES), cases.ON_EVERY_VALUE)
    built_in = [text for text in literals("src/text/built_in_templates.cc") if "{%" in text]
    seeds = [
        *cases.STATEMENTS,
        *("{{ " + text + " }}" for text in cases.EXPRESSIONS),
        *("{% set v = " + value + " %}{{ " + form + " }}" for value, form in operations),
        *(text for text in literals("tests/text/chat_template_test.cc") if "{{" in text or "{%" in text),
        *itertools.starmap(joined, zip(itertools.cycle([*STYLES.values(), *built_in]), REQUESTS * 2)),
    ]
    edges = [str(sign * 2**power - 1) for power in (31, 32, 63, 64, 127) for sign in (1, -1)]
    edges += ["99999999", "1e308", "(1e308*10)", "(2**126)", "(-2**126*2)", r"\ud800", r"\U00110000"]
    pieces = [piece for text in cases.EXPRESSIONS for piece in re.findall(r"[|.]\w+\(?|\w+=", text)]
    return seeds, words("src/text/jinja/*.cc") + [*cases.VARIABLES, *cases.VALUES, *edges, *pieces]


def calls(folder):
    texts = literals("tests/text/output_parser_test.cc")
    tools = json.loads(next(text for text in texts if "$defs" in text))
    write_json(folder / "tools.json", tools)
    replies = [text for text in texts if re.search("[<{[]", text) and "{%" not in text]
    seeds = [chr(choice) + "\0" + reply for reply in replies for choice in range(12)]
    seeds += [joined("\1\6" + reply, {"tools": tools}) for reply in replies if "<parameter=" in reply]
    markers = words("src/text/output/formats.cc", "src/text/output/argument_types.cc")
    names = re.findall(r"\w+", json.dumps(tools))
    return seeds, [marker.replace("~", "") for marker in markers] + names + [" " * 32]


QUESTION = {"messages": [{"role": "user", "content": "Hi"}]}
# The least that each route takes, and the tests that add to it.
ROUTES = [
    (QUESTION, ["chat_route", "bad_requests", "reasoning_and_calls", "structured_output"]),
    ({"prompt": "Hi"}, ["completions_route", "bad_requests"]),
    ({"text": "Hi"}, ["native_routes", "training_routes"]),
    ({"query": "a", "items": ["b", "c"], "label_token_ids": [1, 2]}, ["native_routes"]),
    ({"input": "Hi"}, ["block_apis"]),
    (QUESTION | {"model": "dummy", "max_tokens": 9}, ["block_apis"]),
    (QUESTION | {"model": "dummy"}, ["block_apis"]),
    ({"input": "Hi"}, ["pooling_routes"]),
    ({"text": "Hi"}, ["pooling_routes"]),
    ({"query": "the", "documents": ["tee", "o"]}, ["pooling_routes"]),
    ({"prompt": "Hi"}, ["native_routes"]),
    ({"tokens": [[72, 105]]}, ["native_routes"]),
    ({"rid": "a"}, ["management"]),
    ({"text": '<tool_call>{"name": "f"}</tool_call>', "tool_call_parser": "qwen"}, []),
    ({"text": "<think>a</think>b", "reasoning_parser": "qwen3"}, []),
]


def objects_in(test):
    """The dictionaries and keyword arguments in a test file, as far as they are constant."""
    module = importlib.import_module(f"test_{test}")
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(node, ast.Dict):
            members = [
                (key.value, value)
                for key, value in zip(node.keys, node.values, strict=True)
                if isinstance(key, ast.Constant)
            ]
        else:
            members = [(keyword.arg, keyword.value) for keyword in getattr(node, "keywords", [])]
        found = {}
        for key, value in members:
            if not any(isinstance(part, ast.Call) for part in ast.walk(value)):
                with contextlib.suppress(NameError, TypeError):
                    found[key] = json.loads(json.dumps(eval(ast.unparse(value), vars(module))))
        if found and None not in found:
            yield found


def requests(folder):
    from schema_cases import PARTS, REFUSED, WITH_REFERENCES
    from scripted_model import chat_template, write_encoder, write_model
    from test_structured_output import TOOLS, as_format

    (folder / "model").mkdir(exist_ok=True)
    write_model(folder / "model", chat_template("qwen"))
    (folder / "reranker").mkdir(exist_ok=True)
    write_encoder(folder / "reranker", "BertForSequenceClassification")
    fields = set(literals("src/server/**/*.cc"))
    seeds = []
    for route, (least, tests) in enumerate(ROUTES):
        additions = [found for test in tests for found in objects_in(test) if found.keys() <= fields]
        for more in [{}, {"stream": True}, *additions]:
            seeds.append(joined(chr(route) + "\0", least | more.pop("extra_body", {}) | more))
    for schema in [*PARTS, *WITH_REFERENCES, *(schema for schema, _ in REFUSED)]:
        seeds.append(joined("\0\0", QUESTION | {"response_format": as_format(schema)}))
    for calls in range(12):
        seeds.append(joined("\0" + chr(calls), QUESTION | {"tools": TOOLS, "tool_choice": "required"}))
    tag = {"structures": [{"begin": "<a>", "schema": {"type": "null"}, "end": "</a>"}], "triggers": ["<a"]}
    for constraint in [
        {"regex": r"^(a|[^\d-f]+){1,3}\.\w?$"},
        {"stop_regex": [r"(?<=a)\s+$", r"(\w|[^a]){2,}\1"]},
        {"ebnf": 'root ::= "a" rest*\nrest ::= [b-d]{2} | root'},
        {"structural_tag": json.dumps(tag | {"type": "structural_tag"})},
    ]:
        seeds.append(joined("\2\0", {"text": "Hi", "sampling_params": constraint}))
    names = [text for text in literals("src/server/**/*.cc", "src/text/grammar/*.cc") if " " not in text]
    return [seed for seed in dict.fromkeys(seeds) if len(seed) < 4000], names


def main(target, folder):
    writers = {write.__name__: write for write in [safetensors, tokenizer, template, calls, requests]}
    seeds, dictionary = writers[target](folder)
    shutil.rmtree(folder / "seeds", ignore_errors=True)
    (folder / "seeds").mkdir()
    for number, seed in enumerate(seeds):
        (folder / "seeds" / str(number)).write_bytes(seed.encode(errors="replace"))
    entries = sorted({word.encode() for word in dictionary if 0 < len(word.encode()) <= 64})
    lines = ['"' + "".join(f"\\x{byte:02x}" for byte in entry) + '"\n' for entry in entries]
    (folder / "dictionary").write_text("".join(lines))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
