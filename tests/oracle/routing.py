"""Sequences on which a mixture of experts is far from changing its mind.

Where two experts nearly tie, any rounding may swap them, and one swap outweighs all other errors. A bound on
the error would then be either luck or useless.
"""

from typing import Any

import torch

CANDIDATES = 64


def has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def decisive_tokens(model: Any, seed: int, count: int) -> list[int]:
    """Each is the one, of some random candidates, whose closest routing decision is the clearest."""
    generator = torch.Generator().manual_seed(seed)
    chosen = model.config.num_experts_per_tok
    tokens, cache = [], None
    for _ in range(count):
        candidates = torch.randint(model.config.vocab_size, (CANDIDATES, 1), generator=generator)
        output = model.base_model(
            candidates.to(model.device), past_key_values=cache, use_cache=True, output_router_logits=True
        )
        merits = torch.stack(output.router_logits).topk(chosen + 1).values
        best = (merits[..., -2] - merits[..., -1]).amin(0).argmax()
        tokens.append(int(candidates[int(best)]))
        cache = output.past_key_values
        cache.reorder_cache(best.expand(CANDIDATES))
    return tokens


def experts_chosen(model: Any, tokens: list[int]) -> Any:
    """[layers, tokens, experts for each]"""
    inputs = torch.tensor([tokens], device=model.device)
    logits = model.base_model(inputs, use_cache=False, output_router_logits=True).router_logits
    return torch.stack(logits).topk(model.config.num_experts_per_tok).indices.sort().values
