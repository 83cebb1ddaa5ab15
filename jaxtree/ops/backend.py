"""The kind of device for which a kernel is being traced, and a `vmap` over datasets that suits it."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# What a function takes that runs either in a kernel or, to save its compilation, on the host.
# It is checked at run time only: the type checker would reject most operators on the union.
if TYPE_CHECKING:
    AnyArray = Any
else:
    AnyArray = jax.Array | np.ndarray | np.generic

_CPU_BATCH_ROWS = 6000


def is_tracing_for_cpu() -> bool:
    """Return whether the default device is a CPU. That device is part of the key of every `jax.jit` cache."""
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def get_namespace(array: AnyArray) -> ModuleType:
    """Return `jax.numpy` for a JAX array or tracer, and else `numpy`."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def count_datasets(tree: Any) -> int:
    """Return the length of the first axis that all leaves of `tree` share."""
    return len(jax.tree.leaves(tree)[0])


def map_datasets[Result](
    function: Callable[..., Result], *arguments: Any, sequential: bool = False, row_count: int = 0
) -> Result:
    """Apply `vmap`, except to a single dataset, whose gathers and scatters then need no second index.

    Given each dataset's `row_count`, a CPU takes a few at a time, so that their arrays stay in its cache.
    """
    dataset_count = count_datasets(arguments)
    if dataset_count == 1:
        result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
        return jax.tree.map(lambda leaf: leaf[None], result)
    if sequential:
        return lax.map(lambda dataset: function(*dataset), arguments)
    if dataset_count * row_count > 2 * _CPU_BATCH_ROWS and is_tracing_for_cpu():
        # A batch size that leaves a remainder would compile `function` twice.
        batch_size = math.gcd(dataset_count, 1 << (_CPU_BATCH_ROWS // row_count).bit_length())
        return lax.map(lambda dataset: function(*dataset), arguments, batch_size=batch_size)
    return jax.vmap(function)(*arguments)


def call_on_host[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """As `map_datasets` for a single dataset, on NumPy arrays and without floating-point warnings."""
    with np.errstate(all="ignore"):
        result = function(*jax.tree.map(lambda leaf: np.asarray(leaf)[0], arguments))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], result)
