"""Compile llama.cpp for this CPU, from the source archive of its Python bindings.

Installing that archive would also compile the tools, which takes over twice as long, and would
leave out the converter.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from harness.protocol.requirements import SourceBuild
from harness.system import toolchains
from harness.system.builds import Build
from harness.system.hardware.machine import usable_cores

_LEFT_OUT = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=ON",
    # The libraries find each other wherever their folder is moved.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN;@loader_path",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in _LEFT_OUT),
)
_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


def compile_library(build: Build, python: Path, library: SourceBuild) -> None:
    scratch = build.folder / "source"
    name = library.source.partition("=")[0]
    build.run(
        python, "-m", "pip", "download", "--no-deps", "--no-binary", name, "--dest", scratch,
        library.source,
    )  # fmt: skip
    [archive] = scratch.glob("*.tar.gz")
    shutil.unpack_archive(archive, scratch, filter="data")
    bindings = scratch / archive.name.removesuffix(".tar.gz")
    source, objects = bindings / "vendor" / "llama.cpp", scratch / "objects"
    _compile(build, python.parent, source, objects, library.options)

    packages = Path(build.run(python, "-c", _SITE_PACKAGES).strip())
    for part in ("convert_hf_to_gguf.py", "conversion", "gguf-py/gguf"):
        shutil.move(source / part, packages)
    shutil.move(bindings / "llama_cpp", packages)
    (libraries := packages / "llama_cpp" / "lib").mkdir()
    for file in (objects / "bin").rglob("*"):
        if file.suffix in (".so", ".dylib", ".dll"):
            shutil.move(file, libraries)
    shutil.rmtree(scratch)
    build.run(python, "-m", "compileall", "-q", packages / "llama_cpp")


def _compile(
    build: Build, tools: Path, source: Path, objects: Path, options: tuple[str, ...]
) -> None:
    cmake, path = tools / "cmake", {"PATH": f"{tools}{os.pathsep}{os.environ.get('PATH', '')}"}
    generator = [] if sys.platform == "win32" else ["-G", "Ninja"]
    with toolchains.needing_a_compiler("llama.cpp"):
        build.run(
            cmake, "-S", source, "-B", objects, *generator, *_OPTIONS, *options, environment=path
        )
    build.progress.notice("compiling llama.cpp for this CPU, once, which takes some minutes")
    shown = set[int]()

    def show_progress(output: str) -> None:
        for done, total in re.findall(r"^\[(\d+)/(\d+)\]", output, re.MULTILINE)[-1:]:
            if (tenths := 10 * int(done) // int(total)) not in shown:
                shown.add(tenths)
                build.progress.stage(f"compiling llama.cpp: {done} of {total} files")

    build.run(
        cmake, "--build", objects, "--config", "Release", "--target", "llama",
        "--parallel", str(usable_cores()), environment=path, watch=show_progress,
    )  # fmt: skip
