"""Stands in for nvidia-ml-py. The GPUs are in a JSON file, which a test may change at any time."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

MIB = 2**20
nvmlMemory_v2 = 0x02000028  # noqa: N816


class NVMLError(Exception):
    pass


NVMLError_LibraryNotFound, NVMLError_NotSupported, NVMLError_NoPermission = (
    type(name, (NVMLError,), {}) for name in ("LibraryNotFound", "NotSupported", "NoPermission")
)


def _gpus():
    return json.loads(Path(os.environ["FAKE_GPUS"]).read_text())


def _gpu(handle):
    gpu = _gpus()[handle]
    if gpu.get("lost"):
        raise NVMLError("GPU is lost")
    return gpu


def _memory(handle, version):
    gpu = _gpu(handle)
    used_mib = gpu.get("used_mib", 0) + gpu.get("display_mib", 0)
    return SimpleNamespace(total=gpu["mib"] * MIB, used=used_mib * MIB)


globals().update(
    nvmlInit=lambda: None,
    nvmlDeviceGetCount=lambda: len(_gpus()),
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetUUID=lambda handle: _gpu(handle)["uuid"],
    nvmlDeviceGetName=lambda handle: _gpu(handle)["name"],
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetComputeRunningProcesses=lambda handle: [
        SimpleNamespace(pid=pid) for pid in _gpu(handle).get("pids", ())
    ],
    nvmlDeviceGetGraphicsRunningProcesses=lambda handle: [
        SimpleNamespace(pid=1, usedGpuMemory=_gpu(handle).get("display_mib", 0) * MIB)
    ],
)
