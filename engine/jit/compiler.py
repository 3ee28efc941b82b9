"""Compiles a function together with its helpers, as one LLVM module.

numba would optimize each helper and make machine code of it, and then do both again inside every
function above it. Here a helper is only translated to LLVM's language. The function that Python
calls takes all its helpers in as private functions, and LLVM optimizes the whole once. That is
several times quicker, and lets LLVM inline more.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from numba.core import codegen, compiler, types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from .progress import report_compiling


class _Unoptimized(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout


class _Helper(_Unoptimized):
    """One helper's code. `_Program` links it."""

    symbol: str

    def finalize(self) -> None:
        self._finalized = True


class _Program(_Unoptimized):
    """A function that Python calls, with all the helpers below it."""

    def finalize(self) -> None:
        libraries = list(_needed(self, set()))
        helpers = [library for library in libraries if isinstance(library, _Helper)]
        for helper in helpers:
            self._final_module.link_in(helper._final_module, preserve=True)
        for helper in helpers:
            self._final_module.get_function(helper.symbol).linkage = "internal"
        self._linking_libraries = [library for library in libraries if library not in helpers]
        super().finalize()

    def _optimize_final_module(self) -> None:
        passes, builder = self.codegen._module_pass_manager(opt=2)
        passes.run(self._final_module, builder)


def _needed(library: Any, seen: set[Any]) -> Iterator[Any]:
    """Yields the libraries that `library` calls, directly or through its helpers."""
    for other in library._linking_libraries:
        if other not in seen:
            seen.add(other)
            yield other
            if isinstance(other, _Helper):
                yield from _needed(other, seen)


class WholeProgram(compiler.Compiler):  # type: ignore[misc]
    """numba's pipeline, for a function that Python calls."""

    def compile_extra(self, function: Any) -> Any:
        report_compiling(function)
        self.state.library = _Program(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


def define_helper(function: Callable[..., Any], is_inline: bool) -> None:
    """Lets compiled code call `function`. It cannot allocate arrays, so it counts no references."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, _: Any) -> Any:
            return translate(function, arguments, is_inline).signature

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        helper = translate(function, signature.args, is_inline)
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, signature, values)

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(lower)


def translate(function: Callable[..., Any], arguments: Any, is_inline: bool = False) -> Any:
    """Returns numba's `CompileResult` for a helper. Integers of all widths share one."""
    wide = (types.int64 if isinstance(a, types.Integer) else types.unliteral(a) for a in arguments)
    return _translate(function, tuple(wide), is_inline)


@cache
def _translate(function: Callable[..., Any], arguments: Any, is_inline: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Helper(target.codegen(), function.__name__)
    result = compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library)
    library.symbol = result.fndesc.llvm_func_name
    if is_inline:
        library.get_function(library.symbol).add_function_attribute("alwaysinline")
    return result
