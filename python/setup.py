"""Builds the C library and the command with their own Makefile, and the extension on that library.

With LIBVERBENA_PREFIX, the extension instead loads the libverbena.so in that folder's lib/, whose
header is in its include/. That takes only a C++ compiler, and installs no command.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist
from setuptools.errors import SetupError

HERE = Path(__file__).resolve().parent
# A source distribution carries a copy of what a checkout has in the folder above.
LIBRARY = HERE / "library" if (HERE / "library").is_dir() else HERE.parent
PREFIX = Path(folder).resolve() if (folder := os.environ.get("LIBVERBENA_PREFIX")) else None
LIBRARY_PARTS = ["LICENSE", "Makefile", "include", "lib", "perf", "proto", "tools"]
OLDEST_PYTORCH = "2.8"
ADVICE = (
    "On Debian or Ubuntu: apt-get install g++ make pkg-config protobuf-c-compiler libibverbs-dev "
    "libprotobuf-c-dev libhwloc-dev libnuma-dev libjansson-dev libsodium-dev"
)


def read_version() -> str:
    header = (PREFIX or LIBRARY) / "include" / "verbena.h"
    if PREFIX and not (header.is_file() and (PREFIX / "lib" / "libverbena.so").is_file()):
        raise SetupError(
            f"LIBVERBENA_PREFIX, {PREFIX}, must hold include/verbena.h and lib/libverbena.so"
        )
    if not header.is_file():
        raise SetupError(f"{header} is missing: python/ builds only inside the whole repository")
    return str(re.findall(r'define VB_VERSION "(.*)"', header.read_text())[0])


def make_variable(name: str) -> list[str]:
    command = ["make", "-s", "--no-print-directory", f"--eval=show: ; $(info $({name}))", "show"]
    shown = subprocess.run(command, cwd=LIBRARY, check=True, capture_output=True, text=True)
    return shlex.split(shown.stdout)


def check_system() -> None:
    missing = [tool for tool in ("make", "pkg-config", "protoc-c") if not shutil.which(tool)]
    if not missing:
        packages = make_variable("PACKAGES")
        missing = [name for name in packages if subprocess.call(["pkg-config", "--exists", name])]
    if missing:
        raise SetupError(f"Verbena needs {', '.join(missing)}, which this system lacks. {ADVICE}")


def build_product(name: str) -> Path:
    """LIBVERBENA_A names the libverbena.a of a folder where `make` has built these sources."""
    if built := os.environ.get("LIBVERBENA_A"):
        return Path(built).resolve().parents[1] / name
    # Relative, since make cannot take a path with a space.
    folder = Path(os.path.relpath(HERE / "build" / "library", LIBRARY))
    jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    subprocess.check_call(
        ["make", "-s", f"-j{jobs}", f"BUILD={folder}", folder / name], cwd=LIBRARY
    )
    return LIBRARY / folder / name


def link_library(extension: Extension) -> None:
    extension.include_dirs.append(str((PREFIX or LIBRARY) / "include"))
    if PREFIX:
        extension.extra_objects.append(str(PREFIX / "lib" / "libverbena.so"))
        extension.runtime_library_dirs.append(str(PREFIX / "lib"))
    else:
        check_system()
        extension.extra_objects.append(str(build_product("lib/libverbena.a")))
        extension.extra_link_args += make_variable("LIBS")


class BuildExtension(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            import torch
            from torch.utils import cpp_extension
        except ImportError as error:
            raise SetupError(
                f"{error}: install PyTorch first, and give pip --no-build-isolation"
            ) from error
        if torch.__version__ < OLDEST_PYTORCH + ".0a0":
            raise SetupError(
                f"Verbena needs PyTorch {OLDEST_PYTORCH} or later, and this is {torch.__version__}"
            )
        link_library(extension)
        extension.library_dirs += cpp_extension.library_paths()
        extension.extra_compile_args += [
            f"-isystem{path}" for path in cpp_extension.include_paths()
        ]
        extension.define_macros.append(("BUILT_FOR_TORCH", f'"{torch.__version__}"'))
        # With PyTorch 2.8's pybind11, modules know each other's types only if these are equal.
        for tag in ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI"):
            if value := getattr(torch._C, f"_{tag}", None):
                extension.define_macros.append((tag, f'"{value}"'))
        self.force = True  # what is left of an earlier build may be for another PyTorch
        super().build_extension(extension)


class BuildScripts(Command):
    """The command is a program in C, which the usual step would take for text."""

    def initialize_options(self) -> None:
        pass

    def finalize_options(self) -> None:
        pass

    def get_source_files(self) -> list[str]:
        return []

    def run(self) -> None:
        folder = Path(self.get_finalized_command("build").build_scripts)
        folder.mkdir(parents=True, exist_ok=True)
        command = build_product("bin/verbena")
        subprocess.check_call(["strip", "--strip-debug", "-o", folder / "verbena", command])


class SourceDistribution(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        for part in LIBRARY_PARTS:
            source, target = LIBRARY / part, Path(base_dir, "library", part)
            target.parent.mkdir(exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target)
            else:
                shutil.copy(source, target)


setup(
    version=read_version(),
    ext_modules=[
        Extension(
            "verbena.torch._native",
            sources=["native/module.cpp"],
            depends=sorted(f"native/{header.name}" for header in HERE.glob("native/*.h")),
            libraries=["c10", "torch_cpu", "torch_python"],
            # The time goes in the library, which has its own flags.
            extra_compile_args=["-std=c++20", "-O1", "-g0", "-fopenmp-simd", "-fvisibility=hidden"],
            extra_link_args=["-Wl,--exclude-libs,ALL"],
        )
    ],
    scripts=[] if PREFIX else ["verbena"],
    cmdclass={
        "build_ext": BuildExtension,
        "build_scripts": BuildScripts,
        "sdist": SourceDistribution,
    },
)
