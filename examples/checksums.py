"""Checksum files in parallel, one task to a file, and try again where a host is lost.

python examples/checksums.py /shared/data/*.tar   # writes FILE.sha256 beside each FILE
"""

import argparse
import asyncio
import sys
from pathlib import Path

import offerd


async def checksum(framework: offerd.Framework, path: Path) -> bool:
    # A task starts in an empty sandbox, so it needs the whole path.
    command = ["sh", "-c", 'sha256sum "$0" > "$0.sha256"', str(path.absolute())]
    for _attempt in range(3):
        task = framework.launch(command, resources="cpus:0.5;mem:64")
        status = await task
        if status.state is not offerd.TaskState.LOST:
            break
    print(f"{path}: {status.state} on {task.agent} (offerd logs {task.launch_id})")
    return status.state is offerd.TaskState.FINISHED


async def main(paths: list[Path]) -> bool:
    async with offerd.Framework("checksums") as framework:
        return all(await asyncio.gather(*(checksum(framework, path) for path in paths)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write FILE.sha256 beside each FILE.")
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+")
    sys.exit(0 if asyncio.run(main(parser.parse_args().files)) else 1)
