"""Builds the native kernel. setup.cfg has everything else."""

import os
import zlib
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

# By default a failed build leaves the package to the kernel's Python twin. The project's own builds must not fail.
IS_STRICT = os.environ.get("MOONCAKE_CONN_STRICT_BUILD") == "1"
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter", "-Werror"]
FOLDER = "mooncake_conn/pool/segments/native"
# kernel.py uses a build only if the sources beside it still have this checksum.
SOURCES_CRC = zlib.crc32(b"".join(Path(path).read_bytes() for path in sorted(glob(f"{FOLDER}/*.[ch]"))))

kernel = Extension(
    "mooncake_conn.pool.segments._native",
    sources=sorted(glob(f"{FOLDER}/*.c")),
    depends=sorted(glob(f"{FOLDER}/*.h")),
    define_macros=[
        ("Py_LIMITED_API", "0x030B0000"),  # With the stable ABI, one build serves Python 3.11 and all later ones.
        ("PY_SSIZE_T_CLEAN", None),
        ("_GNU_SOURCE", "1"),
        ("SOURCES_CRC", str(SOURCES_CRC)),
    ],
    py_limited_api=True,
    extra_compile_args=["-std=gnu11", "-O3", "-pthread", "-fvisibility=hidden", *(WARNINGS if IS_STRICT else [])],
    extra_link_args=["-pthread"],
    optional=not IS_STRICT,
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
