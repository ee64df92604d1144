"""The process that LLVM runs in. It is a script, and imports nothing of coopmat's.

It answers each pickled `(source, processor, features)` on its input with an object file.
"""

import functools
import pickle
import signal
import sys
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def _machine(processor: str, features: str) -> Any:
    target = llvm.Target.from_triple("amdgcn-amd-amdhsa")
    return target.create_target_machine(
        processor, features, opt=2, reloc="pic", codemodel="default"
    )


def _compile(source: str, processor: str, features: str) -> Any:
    machine = _machine(processor, features)
    # With `dumpcode`, the object file lists its own instructions, which saves a second compilation.
    source = source.replace('"target-features"="', '"target-features"="+dumpcode,')
    module = llvm.parse_assembly(source, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Core has folded, numbered and hoisted already, so LLVM's usual pipeline would find little.
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, builder)
    return machine.emit_object(module)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_compile(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
