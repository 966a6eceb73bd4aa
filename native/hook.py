"""Builds the native kernels into the wheel, if they can be built."""

import pathlib
import runpy
import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(pathlib.Path(__file__).with_name("compile.py")))
        try:
            script["build_library"]()
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"jaxq is built without its native CPU kernels: {error}")
            return
        build_data["artifacts"].append(f"/jaxq/_kernels/{script['LIBRARY'].name}")
        # The narrowest tag comes first. manylinux and musllinux promise more than a local build.
        portable = ("manylinux", "musllinux")
        platform = next(tag for tag in tags.platform_tags() if not tag.startswith(portable))
        # It is loaded by ctypes, so one wheel serves every Python.
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
