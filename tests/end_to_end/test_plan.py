import json
import shlex

import pytest
from running_server import assert_fails_naming

GIB = 1 << 30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LLAMA_70B_BYTES = 2 * 70_553_706_496  # as published
COLUMNS = ["weights", "activations", "scratch", "cache", "in use", "tokens", "pool"]


@pytest.fixture
def plan(katydid, tmp_path):
    def run(*flags, config=LLAMA_70B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return katydid("plan", tmp_path, *flags)

    return run


def rows_of(result):
    """By tp, ep, attention groups and copies. A layout that does not fit has its reason."""
    assert result.returncode == 0, result.stderr
    rows = {}
    for line in result.stdout.split("\n\n")[1].splitlines()[2:]:
        words = line[1:].split()
        layout = tuple(map(int, words[:4]))
        if not words[4][0].isdigit():
            rows[layout] = " ".join(words[4:])
            continue
        numbers = [None if word == "-" else float(word) for word in words[4:]]
        rows[layout] = dict(zip(COLUMNS, numbers, strict=False), ms=numbers[7:], best=line[0] == "*")
    return rows


def command_of(result):
    return shlex.split(result.stdout.splitlines()[-1])


def test_a_dense_model_comes_to_its_published_size(plan, tmp_path):
    result = plan("--gpu", "h100", "--gpus", "4", "--batch", "1,64,2000")
    rows = rows_of(result)
    assert list(rows) == [(4, 1, 1, 1), (4, 1, 2, 1), (4, 1, 4, 1), (2, 1, 1, 2), (1, 1, 1, 4)]
    assert "too little memory" in rows[1, 1, 1, 4]
    row = rows[4, 1, 1, 1]
    assert row["weights"] == pytest.approx(LLAMA_70B_BYTES / 4 / GIB, rel=0.002)
    assert row["cache"] == pytest.approx(row["tokens"] * 80 * 2 * 2 * 128 * 2 / GIB, abs=0.01)
    assert sum(row[part] for part in COLUMNS[:4]) < row["in use"] < 79.2
    # All but the embedding is read, and there are two sums in each layer.
    reading = (LLAMA_70B_BYTES - 2 * 128256 * 8192) / 4 / 3350e9
    assert row["ms"][0] == pytest.approx(1e3 * (reading + 160 * 5e-6), rel=0.02)
    assert row["ms"][1] > row["ms"][0]
    assert row["ms"][2] is None
    assert row["best"]
    assert command_of(result) == ["katydid", "serve", str(tmp_path), "--tp-size", "4"]


def test_the_engines_flags_count_and_reach_the_command(plan):
    plain = rows_of(plan("--gpu", "h200", "--tp-size", "2"))[2, 1, 1, 1]
    overrides = '{"name": "it\'s"}'
    flags = ["--quantization", "fp8", "--json-model-override-args", overrides, "--kv-cache-dtype", "fp8"]
    result = plan("--gpu", "h200", *flags, "--tp-size", "2")
    (row,) = rows_of(result).values()
    assert row["weights"] == pytest.approx(plain["weights"] * 0.515, rel=0.01)
    assert row["tokens"] / row["cache"] == pytest.approx(2 * plain["tokens"] / plain["cache"], rel=0.001)
    assert command_of(result)[3:] == [*flags, "--tp-size", "2"]


def test_attention_groups_multiply_a_latent_cache(plan):
    config = {"architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 6, "n_routed_experts": 64}
    rows = rows_of(plan("--gpu", "h200", "--gpus", "2", "--context", "1000", config=config))
    assert rows[2, 1, 2, 1]["tokens"] == 2 * rows[2, 1, 2, 1]["pool"] > 1.9 * rows[2, 1, 1, 1]["tokens"]
    # One token's experts seldom fall evenly on the groups.
    assert rows[2, 2, 1, 1]["ms"][0] > rows[2, 1, 1, 1]["ms"][0]


@pytest.mark.parametrize(
    ("flags", "layouts"),
    [
        ("--enable-dp-attention", [(2, 1, 2, 1), (2, 2, 2, 1)]),
        ("--enable-expert-parallel", [(2, 2, 1, 1), (2, 2, 2, 1)]),
        ("--ep 2 --dp 2 --enable-dp-attention", [(2, 2, 2, 1)]),
        ("--ep-size 2", [(2, 2, 1, 1), (2, 2, 2, 1)]),
        ("--tp-size 1", [(1, 1, 1, 2)]),
        ("--dp-size 1", [(2, 1, 1, 1), (2, 2, 1, 1)]),
        ("--dp-size 2", [(1, 1, 1, 2)]),
    ],
)
def test_layout_flags_narrow_the_search_and_the_command_is_that_of_the_best(plan, flags, layouts):
    config = {"architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 2, "num_experts": 16}
    result = plan("--gpu", "h200", "--gpus", "2", *flags.split(), config=config)
    rows = rows_of(result)
    assert list(rows) == layouts
    arguments = command_of(result)[3:]
    assert arguments.count("--tp-size") == 1
    again = plan("--gpu", "h200", *arguments, config=config)
    assert rows_of(again) == {layout: row for layout, row in rows.items() if row["best"]}
    assert command_of(again) == command_of(result)


def test_deterministic_copies_stay_within_machines(plan):
    rows = rows_of(
        plan("--gpu", "h200", "--gpus", "16", "--ep-size", "1", "--enable-deterministic-inference")
    )
    assert "within one machine" in rows[16, 1, 1, 1]
    assert isinstance(rows[8, 1, 1, 2], dict)


def test_several_machines_get_a_command_for_mpirun(plan):
    result = plan("--gpu", "a100", "--tp-size", "8", "--dp-size", "2")
    assert command_of(result)[:3] == ["mpirun", "-np", "2"]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ([], "--gpu"),
        (["--gpu", "h300"], "h200"),
        (["--gpu", "h100"], "nothing runs on 1 x h100"),
        (["--gpu", "h100", "--gpus", "3"], "cannot be divided among 3 ranks"),
        (["--gpu", "h100", "--gpus", "12"], "whole machines"),
        (["--gpu", "h100", "--gpus", "4", "--tp-size", "3"], "--gpus is 4"),
        (["--gpu", "h100", "--gpus", "4", "--enable-expert-parallel"], "it has no experts"),
        (["--gpu", "h100", "--tp-size", "3", "--dp-size", "8"], "machines of 8 GPUs"),
        (["--gpu", "h100", "--tp-size", "16", "--enable-deterministic-inference"], "within one machine"),
        (["--gpu", "rtx4090", "--tp-size", "8", "--enable-deterministic-inference"], "each other's memory"),
        (["--gpu", "h100", "--tp-size", "4", "--ep-size", "2"], "it has no experts"),
        (["--gpu", "h100", "--tp-size", "4", "--context", "8192"], "--context is 8192"),
        (["--gpu", "h100", "--batch", "0"], "--batch"),
    ],
)
def test_what_cannot_be_planned_is_named(plan, flags, name):
    assert_fails_naming(plan(*flags), name)
