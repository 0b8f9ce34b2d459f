"""The compiling process: turns the kernels into one object file that needs only the C library."""

import sys
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from ninelives.kernels.cpu.encoding import ENTRY
from ninelives.kernels.cpu.native import dots, program
from ninelives.kernels.cpu.native.language import INT, OPTIONS, TARGET

_C_LIBRARY = {"exp", "log", "sqrt", "sched_yield", "usleep"}
_FEWEST_PASSES, _MOST_PASSES = 2, 6


def optimised_module(machine: Any) -> Any:
    entry = numba.cfunc(numba.void(*[INT] * 7), **OPTIONS)(program.run)
    module = binding.parse_assembly(dots.with_neon(entry.inspect_llvm()))
    module.triple, module.data_layout = TARGET.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == entry.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    # Later passes find that no kernel can fail, and drop Numba's calls into Python to report it. Kernels
    # that are not inlined may take a pass for each level of their calls.
    for done in range(1, _MOST_PASSES + 1):
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
        passes.getModulePassManager().run(module, passes)
        if done >= _FEWEST_PASSES and not _foreign_symbols(module):
            return module
    raise SystemExit(f"the kernels refer to {', '.join(sorted(_foreign_symbols(module)))}")


def _foreign_symbols(module: Any) -> set[str]:
    needed = {
        symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration
    }
    return {name for name in needed - _C_LIBRARY if not name.startswith("llvm.")}


def main(form: str, output: str) -> None:
    machine = TARGET.machine()
    module = optimised_module(machine)
    code = machine.emit_assembly(module).encode() if form == "assembly" else machine.emit_object(module)
    Path(output).write_bytes(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
