"""Generate the Python stubs of the API into `allocator/offerd/v1`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

PROTOS = Path(__file__).parent
OUTPUTS = ("python", "grpc_python", "mypy", "mypy_grpc")


def main() -> None:
    target = PROTOS.parent / "allocator"
    # protoc finds the mypy plugins on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(
        [
            *(sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTOS}"),
            *(f"--{output}_out={target}" for output in OUTPUTS),
            *sorted(PROTOS.glob("offerd/v1/*.proto")),
        ],
        env=os.environ | {"PATH": path},
        check=True,
    )


if __name__ == "__main__":
    main()
