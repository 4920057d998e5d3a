"""The two kinds of compiled function.

A `kernel` has the one signature that its annotations state. It is compiled on first use, cached on
disk, and runs without the GIL. A `helper` is generic, and is inlined into the kernels that call it.
Neither can allocate: callers pass in all memory.
"""

import ctypes
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu_options import ParallelOptions
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from fastml._core import cache
from fastml._core.memory import marshal, native_type

KERNELS: list[Kernel] = []

if sys.platform != "win32":
    # A child forked while another thread compiles would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Kernel:
    """A lazily compiled function that Python calls directly, and other kernels by address."""

    def __init__(self, function: Callable[..., Any], *, parallel: bool = False, variant: str = "") -> None:
        if variant:  # Closures of one function must not share a cache file or a symbol.
            function.__name__ = function.__qualname__ = f"{function.__name__}_{variant}"
        self._function = function
        self._parallel = parallel
        self.name = f"{function.__module__}.{function.__name__}"
        parameters = inspect.signature(function).parameters.values()
        self._argument_types = tuple(native_type(each.annotation) for each in parameters)
        self._compiled: compiler.CompileResult | None = None
        self._address = 0
        self.__doc__ = function.__doc__
        KERNELS.append(self)

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self._argument_types):
            raise TypeError(f"{self.name} takes {len(self._argument_types)} arguments.")
        return (self._compiled or self.load()).entry_point(*map(marshal, arguments, self._argument_types))

    @property
    def address(self) -> int:
        """Where the machine code starts, for `memory.invoke`."""
        if not self._address:
            self.load()
        return self._address

    def load(self) -> compiler.CompileResult:
        """Fetch the machine code from the cache, or compile it."""
        if self._compiled is None:
            with global_compiler_lock:
                if self._compiled is None:
                    compiled = cache.load(self.name) or self._compile()
                    symbol = compiled.fndesc.llvm_func_name
                    self._address = compiled.library.get_pointer_to_function(symbol)
                    self._compiled = compiled
        return self._compiled

    def _compile(self) -> compiler.CompileResult:
        _explain_the_wait()
        flags = {"release_gil": True, "auto_parallel": ParallelOptions(self._parallel)}
        compiled = _compile(self._function, self._argument_types, _KernelLibrary, flags)
        cache.save(self.name, compiled)
        return compiled


class Callback:
    """Python in place of a kernel, for `memory.invoke`. It gets no arguments, and must not raise."""

    def __init__(self, function: Callable[[], None]) -> None:
        def enter() -> int:
            function()
            return 0  # Numba's status of success.

        self._entry = ctypes.CFUNCTYPE(ctypes.c_int32)(enter)
        self.address = ctypes.cast(self._entry, ctypes.c_void_p).value


def kernel(function: Callable[..., Any]) -> Kernel:
    """Declare a kernel. Its parameters may be int, float, bool, spans and structs."""
    return Kernel(function)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, with positional arguments. Python can still call it too."""

    @functools.cache
    def translate(arguments: tuple[types.Type, ...]) -> compiler.CompileResult:
        flags = {"no_compile": True, "no_cpython_wrapper": True, "forceinline": True}
        return _compile(function, arguments, _InlineOnlyLibrary, flags)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            # Without `unliteral`, each constant argument would get a translation of its own.
            return translate(tuple(map(types.unliteral, arguments))).signature

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        translated = translate(signature.args)
        context.add_linking_libs([translated.library])
        return context.call_internal(builder, translated.fndesc, signature, values)

    return function


def _compile(
    function: Callable[..., Any], arguments: tuple[types.Type, ...], library_class: type, options: dict[str, Any]
) -> compiler.CompileResult:
    flags = compiler.Flags()
    for name, value in {"no_cfunc_wrapper": True, "no_rewrites": True, "error_model": "numpy", **options}.items():
        setattr(flags, name, value)
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = library_class(target.codegen(), function.__name__)
    library.enable_object_caching()
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library)


class _KernelLibrary(JITCodeLibrary):
    """Optimises once, with all helpers inlined.

    Kernels spell out their vectors. LLVM's own vectoriser would only add set-up costs to short
    loops, and emulate gathers in the rest.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager(loop_vectorize=False, slp_vectorize=False)
        passes.run(self._final_module, builder)


class _InlineOnlyLibrary(_KernelLibrary):
    """Keeps a helper as plain IR. Numba would optimise and emit it, and again inside each caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _explain_the_wait() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        # A progress bar may be on the line. It is cleared, and comes back below.
        print("\r\033[Kfastml: compiling for this CPU; later runs reuse the result.", file=sys.stderr)
