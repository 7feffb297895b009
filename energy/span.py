"""The time and energy totals of a named span."""

from dataclasses import dataclass, field, replace

JOULES_PER_WH = 3600.0
JOULES_PER_KWH = 3.6e6
MAX_OTHER_CPU_FRACTION = 0.1  # above this, other processes distort the reading of a machine-wide probe


@dataclass
class Gap:
    """An interval for which the probe had no valid reading."""

    start_seconds: float  # since the meter started
    seconds: float
    reason: str


@dataclass
class Span:
    """Totals over every interval during which the span was open."""

    name: str
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # of this process and its descendants
    joules: float = 0.0  # the probe's readings, `interpolated_joules` and `gpu_joules`
    interpolated_joules: float = 0.0  # estimated for the gaps
    gpu_joules: float = 0.0
    codecarbon_joules: float = 0.0  # CodeCarbon's CPU formula, whichever probe is in use
    domain_joules: dict[str, float] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    machine_cpu_seconds: float = 0.0  # of all processes
    has_hardware_probe: bool = False

    @property
    def wh(self) -> float:
        """The energy in watt-hours."""
        return self.joules / JOULES_PER_WH

    @property
    def watts(self) -> float:
        """The mean power."""
        return self.joules / self.seconds if self.seconds else 0.0

    @property
    def measured(self) -> bool:
        """Whether a hardware counter or sensor covered the entire span."""
        return self.has_hardware_probe and not self.gaps

    @property
    def other_cpu_fraction(self) -> float:
        """The fraction of the machine's busy CPU time that other processes used."""
        other_seconds = self.machine_cpu_seconds - self.cpu_seconds
        return other_seconds / self.machine_cpu_seconds if other_seconds > 0.05 else 0.0  # kernel ticks are 10 ms

    def add_interval(self, delta: Span) -> None:
        """Accumulate `delta`, and merge adjacent gaps that have the same reason."""
        self.seconds += delta.seconds
        self.cpu_seconds += delta.cpu_seconds
        self.machine_cpu_seconds += delta.machine_cpu_seconds
        self.joules += delta.joules
        self.interpolated_joules += delta.interpolated_joules
        self.gpu_joules += delta.gpu_joules
        self.codecarbon_joules += delta.codecarbon_joules
        for domain, joules in delta.domain_joules.items():
            self.domain_joules[domain] = self.domain_joules.get(domain, 0.0) + joules
        for gap in delta.gaps:
            last = self.gaps[-1] if self.gaps else None
            if last and last.reason == gap.reason and gap.start_seconds - last.start_seconds - last.seconds < 1e-6:
                last.seconds += gap.seconds
            else:
                self.gaps.append(replace(gap))
