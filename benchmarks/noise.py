"""Corpora with the noise that real ones have."""

import random
from collections.abc import Sequence


def with_noise(pairs: Sequence[tuple[str, ...]], share: float = 0.3) -> list[tuple[str, ...]]:
    """With that many more rows: copies, swapped and misaligned pairs in equal parts."""
    draw, count = random.Random(0), round(len(pairs) * share / 3)
    copied, swapped, sources, targets = (draw.sample(pairs, count) for _ in range(4))
    rows = [
        *pairs,
        *((source, source) for source, _ in copied),
        *((target, source) for source, target in swapped),
        *((one[0], other[1]) for one, other in zip(sources, targets, strict=True)),
    ]
    draw.shuffle(rows)
    return rows
