"""Compiles a `jax.export` artifact for this CPU with IREE."""

from iree import compiler, runtime

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


def compile_export(exported):
    """The artifact's size in bytes, and a function from NumPy arrays to its result."""
    artifact = compiler.compile_str(
        exported.mlir_module_serialized, input_type="stablehlo", extra_args=FLAGS
    )
    main = runtime.load_vm_flatbuffer(artifact, driver="local-task").main
    return len(artifact), lambda *args: main(*args).to_host()
