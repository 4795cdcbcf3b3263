"""Sequences on which a mixture of experts is far from changing its mind.

Where two experts nearly tie, any rounding may swap them, and one swap outweighs all other errors. A bound on
the error would then be either luck or useless.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

CANDIDATES = 64


def has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


@contextmanager
def routing(model: Any) -> Iterator[list[tuple[Any, Any, Any]]]:
    """Collects each router that runs, with its logits and the experts that it chooses."""
    decisions = []
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith((".mlp.gate", ".mlp.router")):
                stack.enter_context(
                    module.register_forward_hook(
                        lambda router, _, output: decisions.append((router, output[0], output[2]))
                    )
                )
        yield decisions


def lead_at(merits: Any, chosen: int) -> Any:
    best = merits.topk(chosen + 1).values
    return best[..., -2] - best[..., -1]


def clearness(router: Any, logits: Any) -> Any:
    """For each token, by how much the last expert or group that is chosen leads the next."""
    biased = hasattr(router, "e_score_correction_bias")
    merits = logits.sigmoid() + router.e_score_correction_bias if biased else logits
    grouped = biased or getattr(router, "topk_method", "") == "group_limited_greedy"
    if not grouped or router.topk_group == router.num_group:
        return lead_at(merits, router.top_k)
    groups = merits.unflatten(-1, (router.num_group, -1))
    group_merits = groups.topk(2 if biased else 1).values.sum(-1)
    kept = group_merits.topk(router.topk_group).indices
    in_the_running = groups.take_along_dim(kept[..., None], -2).flatten(-2)
    return lead_at(in_the_running, router.top_k).minimum(lead_at(group_merits, router.topk_group))


def decisive_tokens(model: Any, seed: int, count: int) -> list[int]:
    """Each is the one, of some random candidates, whose closest routing decision is the clearest."""
    generator = torch.Generator().manual_seed(seed)
    tokens, cache = [], None
    for _ in range(count):
        candidates = torch.randint(model.config.vocab_size, (CANDIDATES, 1), generator=generator)
        with routing(model) as decisions:
            output = model.base_model(candidates.to(model.device), past_key_values=cache, use_cache=True)
        best = torch.stack([clearness(router, logits) for router, logits, _ in decisions]).amin(0).argmax()
        tokens.append(int(candidates[int(best)]))
        cache = output.past_key_values
        cache.reorder_cache(best.expand(CANDIDATES))
    return tokens


def differently_routed(first: list[tuple[Any, Any, Any]], second: list[tuple[Any, Any, Any]]) -> int:
    """Counts tokens, in each layer."""
    return sum(
        int((one.sort().values != other.sort().values).any(-1).sum())
        for (_, _, one), (_, _, other) in zip(first, second, strict=True)
    )
