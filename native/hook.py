"""Builds the native kernels into the wheel, if they can be built."""

import pathlib
import runpy
import subprocess
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(pathlib.Path(__file__).with_name("compile.py")))
        try:
            script["build_library"]()
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"jaxq is built without its native CPU kernels: {error}")
            return
        build_data["artifacts"].append(f"/jaxq/_kernels/{script['LIBRARY'].name}")
        # It is loaded by ctypes, so one wheel serves every Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
