"""A model's weights, arranged as the thin products of a search read them fastest."""

import numpy as np

from nmt_jax.models.products import TRANSPOSED, is_large
from nmt_jax.models.weights import Arrays, Params, by_path, nested


def for_search(params: Params) -> Params:
    decoder = {
        name: _joined(block) if name.startswith("self_attention") else block
        for name, block in params["decoder"].items()
    }
    return nested(as_stored(by_path(params | {"decoder": decoder})))


def as_stored(weights: Arrays) -> Arrays:
    """Those that are stored by columns are transposed, and so a loaded model's are not copied."""
    weights = dict(weights)
    for path in transposed_paths(weights):
        weights[path + TRANSPOSED] = weights.pop(path).T
    return {path: np.ascontiguousarray(x) for path, x in weights.items()}


def transposed_paths(weights: Arrays) -> list[str]:
    """A large matrix is best read as [outputs, inputs], and a small one the other way round."""
    kernels = [path for path in weights if path.endswith("/kernel")]
    return [path for path in kernels if is_large(*weights[path].shape)]


def _joined(block: Params) -> Params:
    """Self-attention, with one product for queries, keys and values."""
    block, attention = dict(block), dict(block["attention"])
    memory = block.pop("memory")
    parts = attention.pop("query"), memory["key"], memory["value"]
    joined = {"kernel": np.concatenate([part["kernel"].T for part in parts]).T}
    if "bias" in parts[0]:
        biases = [part.get("bias", np.zeros_like(parts[0]["bias"])) for part in parts]
        joined["bias"] = np.concatenate(biases)
    return block | {"attention": attention, "joined": joined}
