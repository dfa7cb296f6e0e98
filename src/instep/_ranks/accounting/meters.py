"""Memory and energy, from the counters that the system offers."""

import os
import re
import resource
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

_POWERCAP = Path("/sys/class/powercap")


def peak_rss_bytes() -> int:
    # getrusage's figure survives exec, so it can be that of whichever process started this one.
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class EnergyMeter:
    """Joules used by this host's processor packages, through RAPL. Most kernels let only root read it."""

    def __init__(self, root: Path = _POWERCAP) -> None:
        self._ranges: dict[Path, int] = {}
        self._readings: dict[Path, int] = {}
        self._microjoules = 0
        self._lock = threading.Lock()
        for zone in root.glob("intel-rapl:*"):
            with suppress(OSError, ValueError):
                if (zone / "name").read_text().startswith("package"):  # The other zones overlap these.
                    self._ranges[zone] = int((zone / "max_energy_range_uj").read_text())
                    self._readings[zone] = int((zone / "energy_uj").read_text())
        if self._readings:
            threading.Thread(target=_sample, args=(weakref.ref(self),), daemon=True).start()

    def joules(self) -> float | None:
        with self._lock, suppress(OSError, ValueError):
            for zone, before in self._readings.items():
                self._readings[zone] = int((zone / "energy_uj").read_text())
                self._microjoules += (self._readings[zone] - before) % self._ranges[zone]
        return self._microjoules / 1e6 if self._readings else None


def gpu_name(device: str) -> str:
    """The UUID of `cuda:N`. torch 2.4 has none, so then its number or name among all the host's devices."""
    import torch

    if uuid := getattr(torch.cuda.get_device_properties(device), "uuid", None):
        return f"GPU-{uuid}"
    index, visible = device.partition(":")[2], os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[int(index)].strip() if visible else index


def gpu_joules(device: str) -> float | None:
    """The device's energy since its driver loaded, where NVML is installed and the device counts it."""
    if device.startswith("cuda"):
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            name = gpu_name(device)
            handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdigit()
                else pynvml.nvmlDeviceGetHandleByUUID(name)
            )
            return pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
    return None


def _sample(reference: "weakref.ref[EnergyMeter]") -> None:
    """A counter wraps within minutes under load, so it must be read more often than that."""
    while meter := reference():
        meter.joules()
        del meter
        time.sleep(30)
