"""A powercap tree of ordinary files whose counters follow a known power, for tests and benchmarks."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from energy import Meter, Probe

RANGE_UJ = 262_143_328_850
type Zones = dict[str, tuple[str, float]]  # directory name -> zone name and watts

LAPTOP: Zones = {
    "intel-rapl:0": ("package-0", 21.35),
    "intel-rapl:0:0": ("core", 15.37),
    "intel-rapl:0:1": ("uncore", 0.07),
}
PSYS_AND_MMIO: Zones = LAPTOP | {"intel-rapl:1": ("psys", 24.69), "intel-rapl-mmio:0": ("package-0", 21.35)}
MIRRORED_DIES: Zones = {"intel-rapl:0": ("package-0-die-0", 68), "intel-rapl:1": ("package-0-die-1", 68)}
TWO_SOCKETS: Zones = {
    "intel-rapl:0": ("package-0", 90),
    "intel-rapl:0:0": ("dram", 12),
    "intel-rapl:1": ("package-1", 70),
    "intel-rapl:1:0": ("dram", 11),
}


class PowercapTree:
    """The kernel's layout: nested zone directories, each with a symbolic link in the class directory `root`."""

    def __init__(self, directory: Path, zones: Zones, start_uj: int = 10**9, range_uj: int = RANGE_UJ) -> None:
        self.root, self.range_uj, self.seconds = directory / "class", range_uj, 0.0
        self.watts = {key: watts for key, (_, watts) in zones.items()}
        # Only zones with equal power, which mirror one counter, start with equal readings.
        self.readings_uj = {key: float(start_uj - 1000 * watts) for key, watts in self.watts.items()}
        self._counter_paths: dict[str, Path] = {}
        self.root.mkdir(parents=True)
        for key, (name, _) in zones.items():
            kind, *indices = key.split(":")
            kind_directory = directory / "devices" / kind
            path = kind_directory.joinpath(*(":".join([kind, *indices[: depth + 1]]) for depth in range(len(indices))))
            path.mkdir(parents=True)
            for link, target in ((self.root / key, path), (self.root / kind, kind_directory)):
                if not link.exists():
                    link.symlink_to(target)
                    (target / "subsystem").symlink_to(self.root)
            (path / "name").write_text(f"{name}\n")
            (path / "max_energy_range_uj").write_text(f"{range_uj}\n")
            self._counter_paths[key] = path / "energy_uj"
            self._counter_paths[key].touch()
        self.advance_clock(0)

    def advance_clock(self, seconds: float) -> None:
        """Add the energy of `seconds` to every counter."""
        self.seconds += seconds
        for key, watts in self.watts.items():
            self.readings_uj[key] = (self.readings_uj[key] + watts * seconds * 1e6) % self.range_uj
            if self._counter_paths[key].exists():  # without truncation, so that a reader never sees an empty file
                descriptor = os.open(self._counter_paths[key], os.O_WRONLY)
                os.write(descriptor, b"%020d\n" % self.readings_uj[key])
                os.close(descriptor)

    def reset_counters(self) -> None:
        """Set all counters to 0, as a resume from suspend does."""
        self.readings_uj = dict.fromkeys(self.readings_uj, 0.0)

    @contextmanager
    def run_in_real_time(
        self, on_update: Callable[[], object] = lambda: None, interval_seconds: float = 0.005
    ) -> Iterator[None]:
        """Advance the counters from a background thread."""
        stop_event = threading.Event()

        def update_counters() -> None:
            previous = time.monotonic()
            while not stop_event.wait(interval_seconds):
                on_update()
                now = time.monotonic()
                self.advance_clock(now - previous)
                previous = now

        thread = threading.Thread(target=update_counters, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def create_meter(self, open_probe: Callable[[], Probe], trace: bool = False) -> Meter:
        """Return a meter on the simulated clock, which only the caller polls."""
        with self.run_in_real_time():
            probe = open_probe()
        return Meter(probe, clock=lambda: self.seconds, poll_seconds=1e6, trace=trace)
