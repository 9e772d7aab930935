"""The tokens that a search chooses among, and their places in its logits."""

from typing import Any

import numpy as np

from nmt_jax.decoding.queues import Queue
from nmt_jax.decoding.top_k import BLOCK
from nmt_jax.text.shortlist import OWN_PER_TOKEN, Shortlist
from nmt_jax.text.tokenizer import Tokenizer


class WholeVocabulary:
    """Every token, with its id as its place."""

    common: Any = None

    def __init__(self, target: Tokenizer) -> None:
        self.target = target
        self._kinds = np.zeros((3, target.size), bool)
        self._kinds[0, target.banned_ids()] = self._kinds[1, target.blank_ids()] = True

    def kinds(self, width: int, steered: bool) -> np.ndarray:
        """[3, places]: which are banned, blank, and joining. Only steering needs the last."""
        if steered:
            self._kinds[2, self.target.joining_ids] = True
        return self._kinds.copy()

    def own_tokens(self, sources: dict[int, list[int]], queue: Queue) -> Any:
        """What each sentence adds to the common tokens."""
        return None

    def places(self, ids: list[int]) -> Any:
        """Of tokens that every sentence has."""
        return ids

    def ids(self, places: np.ndarray, own_tokens: Any, rows: np.ndarray) -> np.ndarray:
        """For the places [rows, beams, steps] that those rows chose."""
        return places


def _own_places(width: int) -> int:
    """In whole blocks, which saves top-k a copy of the logits."""
    return -(-OWN_PER_TOKEN * width // BLOCK) * BLOCK


class Shortlisted(WholeVocabulary):
    """A shortlist's common tokens, and then each sentence's own."""

    def __init__(self, whole: WholeVocabulary, shortlist: Shortlist) -> None:
        self._whole, self._shortlist = whole, shortlist
        self.target, self.common = whole.target, shortlist.common

    def kinds(self, width: int, steered: bool) -> np.ndarray:
        own = np.zeros((3, _own_places(width)), bool)
        return np.concatenate([self._whole.kinds(width, steered)[:, self.common], own], axis=1)

    def own_tokens(self, sources: dict[int, list[int]], queue: Queue) -> np.ndarray:
        tokens = np.full((queue.size, _own_places(queue.shape.width)), -1, np.int32)
        for row, source in sources.items():
            own = self._shortlist.own_tokens(source)
            tokens[row, : len(own)] = own
        return tokens

    def places(self, ids: list[int]) -> np.ndarray:
        return np.searchsorted(self.common, ids)

    def ids(self, places: np.ndarray, own_tokens: Any, rows: np.ndarray) -> np.ndarray:
        own = own_tokens[rows[:, None, None], np.maximum(places - len(self.common), 0)]
        return np.where(places < len(self.common), self.common.take(places, mode="clip"), own)
