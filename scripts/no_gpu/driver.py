"""Builds and loads a library that stands in for the CUDA driver, the runtime and cuBLAS, in this process only."""

import atexit
import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from no_gpu.cards import Card

_LIBRARY, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# Expandable segments ask the management library about links between cards. It reports none, and counts no cards.
_NVML_QUERIES = ["HandleByPciBusId_v2", "GpuFabricInfoV", "ComputeRunningProcesses"]
_NVML_QUERIES += ["NvLinkRemoteDeviceType", "NvLinkRemotePciInfo_v2"]
_NVML_STATUSES = {"Init": 1, "Init_v2": 0, "SystemGetCudaDriverVersion_v2": 1} | {
    f"DeviceGet{name}": 0 for name in _NVML_QUERIES
}
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h")
_LEFT_TO_CUDA = r"cudaGetError(Name|String)|cublasLtGetVersion"
# The body of each call that stand_in.c does not define, by the first pattern that matches its name.
_BODIES = {
    "cuDeviceGet|cuCtxGetDevice": "*out = 0, 0",
    "cuDeviceGetCount": "*out = 1, 0",
    "cudaDriverGetVersion|cuDriverGetVersion|cudaRuntimeGetVersion": "*out = 13000, 0",
    r".*Launch(Cooperative)?Kernel.*|cudaMemsetAsync|cublas.?[gG]em[mv].*|cublasLtMatmul": "kernel()",
    r".*Create(WithFlags|WithPriority|_v2)?|cuModule(Load.*|GetFunction)|cuDevicePrimaryCtxRetain": "handle(out)",
    "cudaGraphInstantiateWithFlags": "handle(out)",
    ".*": "0",
}
_STREAMS = 512  # torch makes at most 128 for a device
_LARGEST_READ = 2**16  # bytes. A larger copy is a gradient or a weight, whose values nothing looks at


class Driver:
    """Loads the library that `build` has left in a folder. It must be made before torch is imported."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self._library = ctypes.CDLL(str(folder / _LIBRARY), mode=ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(folder / _NVML))
        self.mute: Callable[[bool], None] = self._library.mute
        self.host_clock = (ctypes.c_long * _STREAMS).in_dll(self._library, "host_clock")
        self._stream_clocks = (ctypes.c_long * _STREAMS * _STREAMS).in_dll(self._library, "stream_clocks")
        os.environ |= {"TRITON_LIBCUDA_PATH": str(folder), "USE_PYTORCH_KERNEL_CACHE": "0"}
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))))
        # Every timing here is a tie, so what the compiler tunes must never reach the cache of a real run.
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # a worker process would not have the stand-in
        self.answer: Callable[[int], list[Any]] = lambda count: [0] * count  # the int64 values that a read finds
        self.on_launch: Callable[[], None] = lambda: None
        self._callbacks: list[Any] = []

    def watch(self) -> None:
        """Has the library call `answer` for each read, and `on_launch` for each launch."""
        self._call_back("on_read", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(self._read))
        self._call_back("on_launch", ctypes.CFUNCTYPE(None)(lambda: self.on_launch()))

    def watch_waits(self, on_wait: Callable[[Any], None]) -> None:
        """Has the library pass on the clock that the host is about to wait for."""
        self._call_back("on_wait", ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_long))(on_wait))

    def _call_back(self, name: str, callback: Any) -> None:
        self._callbacks.append(callback)
        pointer = ctypes.c_void_p.in_dll(self._library, name)
        pointer.value = ctypes.cast(callback, ctypes.c_void_p).value
        atexit.register(setattr, pointer, "value", None)  # torch's destructors outlast Python

    def stream(self, handle: int) -> tuple[int, Any]:
        """Returns a stream's number, which is 0 for the default stream, and its vector clock."""
        number = handle and (handle - ctypes.addressof(self._stream_clocks)) // ctypes.sizeof(self.host_clock)
        return number, self._stream_clocks[number]

    def is_pinned(self, address: int) -> bool:
        return bool(self._library.is_pinned(ctypes.c_void_p(address)))

    @property
    def waits(self) -> int:
        """How often the host has waited for the device."""
        return ctypes.c_long.in_dll(self._library, "waits").value

    @property
    def overlapped_waits(self) -> int:
        """How often the host has waited for an event that had more work queued behind it."""
        return ctypes.c_long.in_dll(self._library, "overlapped").value

    @property
    def strays(self) -> int:
        """How many kernels were launched while it was not muted."""
        return ctypes.c_long.in_dll(self._library, "strays").value

    @property
    def pinned_bytes(self) -> int:
        """All that has been pinned so far, whether or not it still is."""
        return ctypes.c_long.in_dll(self._library, "pinned").value

    @property
    def copied_bytes(self) -> tuple[int, ...]:
        """All that has gone to the card so far, and all that has come back."""
        return tuple(ctypes.c_long.in_dll(self._library, name).value for name in ("uploaded", "downloaded"))

    def _read(self, address: int, size: int) -> None:
        """Read as floats, small integers are about zero, so a loss or a norm is finite."""
        if size <= _LARGEST_READ:
            ctypes.memset(address, 0, size)
            (ctypes.c_int64 * (size // 8)).from_address(address)[:] = self.answer(size // 8)


def build(card: Card, folder: Path, *, holds_values: bool) -> None:
    """Compiles the library for a card. If it `holds_values`, device memory is real memory of the host."""
    packages = Path(sysconfig.get_path("purelib"))
    if not (headers := packages / "nvidia/cu13/include").is_dir():
        print("error: This needs Linux and a CUDA 13 build of torch. Start it with make.", file=sys.stderr)
        sys.exit(2)
    source = Path(__file__).with_name("stand_in.c").read_text()
    declared = "".join((headers / name).read_text() for name in _HEADERS)
    for name in sorted(set(re.findall(r"(?:API|#define cu\w+)\s+(?:__CUDA_API_\w+\()?(cu\w+)", declared))):
        if f"CALL({name}," not in source and not re.fullmatch(_LEFT_TO_CUDA, name):
            body = next(body for pattern, body in _BODIES.items() if re.fullmatch(pattern, name))
            source += f"int {name}(int *out) {{ return {body}; }}\n"
    tracing = "".join(header.read_text() for header in headers.glob("cupti_*.h"))
    for name in sorted(set(re.findall(r"CUPTIAPI\s+(cupti\w+)", tracing)) - {"cuptiGetResultString"}):
        source += f"int {name}() {{ return 15; }}\n"  # not initialized, so the profiler traces the host alone
    figures = {
        "NAME": f'"NVIDIA {card.device}"',
        "HOLDS_VALUES": int(holds_values),
        "STREAMS": _STREAMS,
        "CAPABILITY": card.capability,
        "PROCESSORS": card.processors,
        "CACHE": card.cache_mib << 20,
        "SHARED": card.shared_kib << 10,
        "MEMORY": int(card.gib * 2**30),
    }
    flags = [f"-I{headers}", f"-I{packages}/triton/backends/nvidia/include"]
    _compile(source, folder / _LIBRARY, *flags, *(f"-D{name}={value}" for name, value in figures.items()))
    _compile(
        "".join(f"int nvml{name}() {{ return {status}; }}" for name, status in _NVML_STATUSES.items()), folder / _NVML
    )


def _compile(source: str, library: Path, *flags: str) -> None:
    command = ["gcc", "-shared", "-fPIC", *flags, f"-Wl,-soname,{library.name},-Bsymbolic"]
    subprocess.run([*command, "-x", "c", "-", "-o", str(library), "-ldl"], input=source, text=True, check=True)
