"""Compiles ../proto into the package, so that no generated code is kept in the repository."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PROTO = Path(__file__).resolve().parent.parent / "proto"


class BuildWithProtocol(build_py):
    def run(self) -> None:
        super().run()
        outputs = [f"--{kind}_out={self.build_lib}" for kind in ("python", "pyi", "grpc_python")]
        files = sorted(PROTO.glob("metasrv/v1/*.proto"))
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs, *files], check=True)
        Path(self.build_lib, "metasrv/v1/__init__.py").touch()


# Generated code refuses libraries that are older than its generator.
libraries = [f"{name}>={version(name)}" for name in ("grpcio", "protobuf")]
setup(cmdclass={"build_py": BuildWithProtocol}, install_requires=[*libraries, "googleapis-common-protos>=1.66"])
