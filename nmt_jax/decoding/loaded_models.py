"""One or more models with their weights on every local device, and the programs that run them."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from nmt_jax import hardware, runtime
from nmt_jax.decoding.ensemble import Ensemble
from nmt_jax.models.search_weights import for_search
from nmt_jax.models.weights import Params
from nmt_jax.store.model_directory import StoredModel

MOST_PROGRAMS = 24  # Of one function. Each takes megabytes, and hundreds of memory mappings.
_AXIS = "sentences"


class LoadedModels:
    def __init__(self, models: Sequence[StoredModel], dtype: str) -> None:
        self.dtype = hardware.compute_dtype(dtype)
        self.ensemble = Ensemble(tuple(model.module(self.dtype) for model in models))
        self.tokenizers = models[0].tokenizers
        self.longest_source = min(model.config.encoder.longest for model in models)
        self.longest_target = min(model.config.decoder.longest for model in models)
        self.devices = jax.local_device_count()
        self._mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
        directions = [model.tokenizers.source.right_to_left for model in models]
        self._flips = [direction != directions[0] for direction in directions]
        self.set_weights([model.params for model in models])

    def set_weights(self, weights: Sequence[Params]) -> None:
        weights = [for_search(params) for params in weights]
        cast = jax.tree.map(self._cast, weights)
        self.weight_bytes = sum(x.nbytes for x in jax.tree.leaves(cast))
        with runtime.on_out_of_memory("The model's weights do not fit."):
            self._weights = self.on_every_device(cast)

    def on_every_device[T](self, arrays: T) -> T:
        return jax.device_put(arrays, jax.sharding.NamedSharding(self._mesh, PartitionSpec()))

    def _cast(self, weight: np.ndarray) -> np.ndarray:
        """Matrices are narrowed once, here. Those stored in 16 bits widen only as they are read."""
        if weight.ndim < 2:
            return weight.astype(np.float32, copy=False)
        is_narrower = weight.itemsize < self.dtype.itemsize
        return weight if is_narrower else weight.astype(self.dtype, copy=False)

    def for_each_member(self, sources: Sequence[list[int]]) -> list[Sequence[list[int]]]:
        """The first member's source ids, in the direction that each member reads."""
        return [[[*x[-2::-1], x[-1]] for x in sources] if flip else sources for flip in self._flips]

    def compile(self, function: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Turns `function(weights, shared, batch)` into a function of the last two.

        Each device takes some rows of `batch`. Only the programs used most recently are kept.
        """
        lock = threading.Lock()

        @functools.lru_cache(MOST_PROGRAMS)
        def program_for(*shapes: Any) -> Any:
            def run(weights: Any, shared: Any, batch: Any) -> Any:
                with hardware.products_in(self.dtype):
                    return function(weights, shared, batch)

            runtime.trim_compilation_cache()
            whole, split = PartitionSpec(), PartitionSpec(_AXIS)
            specs: Any = {"in_specs": (whole, whole, split), "out_specs": split}
            on_each_device = jax.shard_map(run, mesh=self._mesh, check_vma=False, **specs)
            return jax.jit(on_each_device, compiler_options=hardware.current().compiler_options)

        def call(shared: Any, batch: Any) -> Any:
            arrays, structure = jax.tree.flatten((shared, batch))
            with lock:  # Two threads would otherwise each make and compile their own.
                program = program_for(structure, *(x.shape for x in arrays))
            return jax.device_get(program(self._weights, shared, batch))

        return call
