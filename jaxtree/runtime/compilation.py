"""`jit` for jaxtree's kernels: programs are kept on disk, and a long process holds a bounded number.

JAX's persistent cache serves all code in a process or none, and finds a program only after tracing and
lowering it. A `Kernel` finds its program from the arguments alone, and touches no setting of JAX.
"""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import update_wrapper, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.util import register_cache
from jax.extend.core import find_top_trace
from jax.stages import Compiled

from jaxtree.runtime.program_store import load_or_compile

_INITIAL_PROGRAM_LIMIT = 64  # a program holds about 100 memory maps, of which Linux allows 65,530
_MAX_PROGRAM_LIMIT = 96

with jax.core.eval_context():
    _EAGER_TRACE = find_top_trace(())


class ProgramKey(NamedTuple):
    """All that decides which program a call runs."""

    kernel_name: str
    static_arguments: tuple[tuple[str, Hashable], ...]
    structure: jax.tree_util.PyTreeDef  # of the other arguments
    leaf_types: tuple[Hashable, ...]
    uses_x64: bool
    default_device: jax.Device | str | None


class _LoadedPrograms:
    """The `limit` most recently used programs."""

    def __init__(self) -> None:
        self.limit = _INITIAL_PROGRAM_LIMIT
        self._programs: OrderedDict[ProgramKey, Compiled] = OrderedDict()
        self._evicted_hashes: set[int] = set()
        self._build_locks: dict[ProgramKey, threading.Lock] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._programs)

    def find(self, key: ProgramKey) -> Compiled | None:
        with self._lock:
            program = self._programs.get(key)
            if program is not None:
                self._programs.move_to_end(key)
        return program

    def build_once(self, key: ProgramKey, build: Callable[[], Compiled]) -> Compiled:
        """Threads that need the same program wait for the first one to build it."""
        with self._build_locks.setdefault(key, threading.Lock()):
            try:
                return self.find(key) or self._insert(key, build())
            finally:
                self._build_locks.pop(key, None)

    def _insert(self, key: ProgramKey, program: Compiled) -> Compiled:
        with self._lock:
            # A loop that needs more than `limit` programs would otherwise reload them in every iteration.
            if hash(key) in self._evicted_hashes and self.limit < _MAX_PROGRAM_LIMIT:
                self.limit += 1
            self._programs[key] = program
            while len(self._programs) > self.limit:
                self._evicted_hashes.add(hash(self._programs.popitem(last=False)[0]))
        return program

    def cache_clear(self) -> None:
        """Called by `jax.clear_caches`."""
        with self._lock:
            self._programs.clear()
            self._evicted_hashes.clear()


_loaded_programs = _LoadedPrograms()
register_cache(_loaded_programs, "jaxtree's programs")


def _describe_leaf(leaf: Any, default_device: Any) -> Hashable:
    """A NumPy array and a JAX array on the default device have the same description, and share a program."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, leaf.dtype
    if not isinstance(leaf, jax.Array):
        return type(leaf)
    sharding = _get_explicit_sharding(leaf, default_device)
    if sharding is None and not leaf.weak_type:
        return leaf.shape, leaf.dtype
    return leaf.shape, leaf.dtype, leaf.weak_type, sharding


def _get_explicit_sharding(array: jax.Array, default_device: Any) -> jax.sharding.Sharding | None:
    """None if the array does not move a computation from the default device."""
    return array.sharding if array.committed and array.devices() != {default_device} else None


def _to_abstract(leaf: Any, default_device: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    sharding = _get_explicit_sharding(leaf, default_device)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)


class Kernel[Result]:
    """A jitted function of the package. It takes NumPy or JAX arrays, and inside a trace it is `jax.jit`."""

    def __init__(
        self, function: Callable[..., Result], static_names: Sequence[str], donated_names: Sequence[str]
    ) -> None:
        if "<" in function.__qualname__:
            raise TypeError(f"the name {function.__qualname__} does not identify a function; use jax.jit")
        update_wrapper(self, function)
        self._jitted = jax.jit(function, static_argnames=static_names)
        self._function = function
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._parameter_names = tuple(inspect.signature(function).parameters)
        self._static_names = static_names
        self._donated_names = donated_names

    def __call__(self, *positional: Any, **keywords: Any) -> Result:
        if find_top_trace(()) is not _EAGER_TRACE:
            return self._jitted(*positional, **keywords)
        arguments = dict(zip(self._parameter_names[: len(positional)], positional, strict=True), **keywords)
        static = tuple((name, arguments.pop(name)) for name in self._static_names if name in arguments)
        leaves, structure = jax.tree.flatten(arguments)
        default_device = jax.default_device.value
        leaf_types = tuple([_describe_leaf(leaf, default_device) for leaf in leaves])
        key = ProgramKey(self._name, static, structure, leaf_types, jax.enable_x64.value, default_device)
        program = _loaded_programs.find(key) or _loaded_programs.build_once(
            key, lambda: load_or_compile(key, leaves, lambda: self._compile(key, leaves))
        )
        return program(*leaves)

    def _compile(self, key: ProgramKey, leaves: Sequence[Any]) -> Compiled:
        return self.trace_program(key, leaves).lower().compile()

    def trace_program(self, key: ProgramKey, leaves: Sequence[Any]) -> jax.stages.Traced:
        # JAX keeps what it traced and compiled for as long as the function lives, so each program has one.
        def run(*leaves: Any) -> Result:
            return self._function(**key.structure.unflatten(leaves), **dict(key.static_arguments))

        run.__name__ = self._function.__name__
        leaf_indices = key.structure.unflatten(range(len(leaves)))
        donated = jax.tree.leaves([leaf_indices[name] for name in self._donated_names])
        return jax.jit(run, donate_argnums=donated).trace(
            *(_to_abstract(leaf, key.default_device) for leaf in leaves)
        )


def jit[Result](
    function: Callable[..., Result],
    static_argnames: str | Sequence[str] = (),
    donate_argnames: str | Sequence[str] = (),
) -> Kernel[Result]:
    """As `jax.jit`, for a function that its module and name identify: it must not be a closure."""
    static_names, donated_names = (
        [names] if isinstance(names, str) else names for names in (static_argnames, donate_argnames)
    )
    return Kernel(function, static_names, donated_names)


def stage[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Jit a function whose first argument is static. Outside a trace it returns NumPy arrays."""
    kernel = jit(function, static_argnames=next(iter(inspect.signature(function).parameters)))

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        result = kernel(*arguments, **keywords)
        return jax.tree.map(np.asarray, result) if find_top_trace(()) is _EAGER_TRACE else result

    return call
