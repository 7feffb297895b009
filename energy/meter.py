"""`Meter`: polls a probe in a background thread, and adds each reading to the open spans."""

import copy
import inspect
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import wraps
from typing import Any, NamedTuple, Self, cast

from energy import host
from energy.probe import EnergyReading, Probe
from energy.probes import open_probe
from energy.probes.power_models import EstimateProbe
from energy.span import JOULES_PER_WH, MAX_OTHER_CPU_FRACTION, Gap, Span


class TracePoint(NamedTuple):
    """The mean power of the interval that ends at `seconds`, or None for a gap."""

    seconds: float
    watts: float | None


class _Clocks(NamedTuple):
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    machine_cpu_seconds: float = 0.0
    suspended_seconds: float = 0.0


class Meter:
    """A context manager that meters its block. `span` meters a named section of it.

    `probe` is a probe name, a `Probe`, or None for the best available one. The readings of `gpu` are added to it.
    """

    probe: Probe

    def __init__(
        self,
        probe: str | Probe | None = None,
        *,
        tdp_watts: float | None = None,
        gpu: Probe | None = None,
        trace: bool = False,
        poll_seconds: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._requested_probe, self._tdp_watts, self.gpu = probe, tdp_watts, gpu
        self._is_tracing, self._poll_seconds, self._clock = trace, poll_seconds, clock
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._current_path = ContextVar("span_path", default="")  # separate for each thread and asyncio task
        self._open_paths: Counter[str] = Counter()
        self._thread: threading.Thread | None = None
        self._previous_clocks = _Clocks()
        self.total = Span("total")
        self.spans: dict[str, Span] = {}  # by path, such as "finetune/validate"
        self.trace: list[TracePoint] = []

    def __enter__(self) -> Self:
        if self._thread:
            raise RuntimeError("this meter is already running; use meter.span(name) for a nested section")
        self._codecarbon_estimate, self._pid = EstimateProbe(self._tdp_watts), os.getpid()
        requested = self._requested_probe
        self.probe = open_probe(requested, self._tdp_watts) if isinstance(requested, str | None) else requested
        self.total, self.spans, self.trace = Span("total", has_hardware_probe=self.probe.measured), {}, []
        self._previous_clocks = self._read_clocks(min_cpu_seconds=0)
        for probe in filter(None, (self.probe, self.gpu)):
            probe.poll(0)  # discard the energy since the probe was opened
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, name="energy-meter", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_forked:
            return
        assert self._thread
        self._stop_event.set()
        self._thread.join()
        self.poll()
        self._thread = None
        for probe in filter(None, (self.probe, self.gpu)):
            probe.close()

    def __str__(self) -> str:
        source = describe_source(self.get_provenance())
        return f"{self.wh:.4g} Wh ({self.joules:.4g} J) in {self.seconds:.2f} s, {source}"

    @property
    def joules(self) -> float:
        """The total energy so far."""
        self.poll()
        return self.total.joules

    @property
    def wh(self) -> float:
        """The total energy so far, in watt-hours."""
        return self.joules / JOULES_PER_WH

    @property
    def seconds(self) -> float:
        """The elapsed wall time."""
        self.poll()
        return self.total.seconds

    @property
    def measured(self) -> bool:
        """Whether a hardware counter or sensor has covered the entire time."""
        return self.total.measured

    def span(self, name: str) -> _SpanScope:
        """Return a context manager, also usable as a decorator, that accumulates into `spans`. Spans nest."""
        return _SpanScope(lambda: self._open_span(name))

    def poll(self) -> None:
        """Read the probe, and update the total and the open spans."""
        if self._is_forked:
            return
        with self._lock:
            if not self._thread:
                return
            previous = self._previous_clocks
            current = self._previous_clocks = self._read_clocks(previous.cpu_seconds)
            elapsed = _Clocks(*(now - before for now, before in zip(current, previous, strict=True)))
            delta = Span("", elapsed.seconds, elapsed.cpu_seconds, machine_cpu_seconds=elapsed.machine_cpu_seconds)

            reading = _poll_probe(self.probe, delta.seconds)
            is_estimate = isinstance(self.probe, EstimateProbe)
            estimate = reading if is_estimate else self._codecarbon_estimate.poll(delta.seconds)
            delta.codecarbon_joules = estimate.joules
            if elapsed.suspended_seconds > 1 and self.probe.measured:
                reading = EnergyReading(gap_reason="the machine was suspended")
            delta.domain_joules = reading.domain_joules
            delta.joules = self._resolve_joules(delta, reading, self.total.joules - self.total.gpu_joules)
            if self.gpu:
                gpu_reading = _poll_probe(self.gpu, delta.seconds)
                delta.gpu_joules = self._resolve_joules(delta, gpu_reading, self.total.gpu_joules)
                delta.joules += delta.gpu_joules

            for span in (self.total, *(self.spans[path] for path in self._open_paths)):
                span.add_interval(delta)
            if self._is_tracing and delta.seconds > 0.02:  # a shorter interval shows only quantization noise
                self.trace.append(TracePoint(self.total.seconds, None if delta.gaps else delta.watts))

    def take_snapshot(self) -> dict[str, Span]:
        """Return a consistent copy of all spans by path, with the total under the empty path."""
        with self._lock:
            self.poll()
            return copy.deepcopy({"": self.total} | self.spans)

    def add_gpu(self, gpu: Probe) -> None:
        """Start adding the readings of `gpu` to a running meter."""
        with self._lock:
            self.poll()
            self.gpu = gpu
            gpu.poll(0)

    def get_provenance(self, span: Span | None = None) -> dict[str, Any]:
        """Return the source and the caveats of a span's energy, or of the total, as a JSON-compatible dict."""
        span, factors = span or self.total, self.probe.likely_range
        cpu_wh, gpu_wh = (span.joules - span.gpu_joules) / JOULES_PER_WH, span.gpu_joules / JOULES_PER_WH
        return {
            "probe": self.probe.name,
            "measured": span.measured,
            "covers": self.probe.covers + (f", plus {self.gpu.covers} ({self.gpu.name})" if self.gpu else ""),
            "domains": dict(span.domain_joules) | ({"gpu": span.gpu_joules} if self.gpu else {}),
            "assumptions": self.probe.assumptions | (self.gpu.assumptions if self.gpu else {}),
            "gaps": [asdict(gap) for gap in span.gaps],
            "bridged_joules": span.interpolated_joules,
            "other_cpu_share": span.other_cpu_fraction,
            "counts_others": self.probe.counts_others,
            "own_wh": cpu_wh * (1 - span.other_cpu_fraction) + gpu_wh if self.probe.counts_others else span.wh,
            "codecarbon_wh": span.codecarbon_joules / JOULES_PER_WH + gpu_wh,  # CodeCarbon reads the same GPU counter
            "range_wh": [factor * cpu_wh + gpu_wh for factor in factors] if factors else None,
        }

    @property
    def _is_forked(self) -> bool:
        """In a forked child, the polling thread does not exist and the lock may never be released."""
        return os.getpid() != self._pid

    @contextmanager
    def _open_span(self, name: str) -> Iterator[Span]:
        if self._is_forked:
            raise RuntimeError(f"span {name!r}: this meter belongs to the parent process; create a new Meter")
        if not self._thread:
            raise RuntimeError(f"span {name!r} needs a running meter; open it inside `with Meter() as meter:`")
        parent_path = self._current_path.get()
        path = f"{parent_path}/{name}" if parent_path else name
        self._current_path.set(path)
        with self._lock:
            self.poll()
            span = self.spans.setdefault(path, Span(path, has_hardware_probe=self.probe.measured))
            self._open_paths[path] += 1
        try:
            yield span
        finally:
            if not self._is_forked:
                with self._lock:
                    self.poll()
                    self._open_paths -= Counter([path])
            self._current_path.set(parent_path)

    def _resolve_joules(self, delta: Span, reading: EnergyReading, total_joules: float) -> float:
        """Return `reading.joules`. If it is missing, estimate it from the mean power and append a `Gap` to `delta`."""
        if not reading.gap_reason:
            return reading.joules
        has_history = total_joules > 0 and self.total.seconds > 0.1
        joules = total_joules / self.total.seconds * delta.seconds if has_history else delta.codecarbon_joules
        delta.gaps.append(Gap(self.total.seconds, delta.seconds, reading.gap_reason))
        delta.interpolated_joules += joules
        return joules

    def _read_clocks(self, min_cpu_seconds: float) -> _Clocks:
        machine = host.read_machine_cpu_time()
        cpu_seconds = max(host.read_process_cpu_seconds(), min_cpu_seconds)  # an orphaned descendant leaves the sum
        busy_seconds = machine.busy_seconds - machine.stolen_seconds
        return _Clocks(self._clock(), cpu_seconds, busy_seconds, host.read_suspended_seconds())

    def _poll_until_stopped(self) -> None:
        while not self._stop_event.wait(self._poll_seconds or self.probe.poll_seconds):
            self.poll()


def describe_source(provenance: Mapping[str, Any]) -> str:
    """Return a one-line summary of `Meter.get_provenance`, such as "measured (rapl)", with any caveats."""
    text = f"{'measured' if provenance['measured'] else 'estimated'} ({provenance['probe']})"
    if likely_wh := provenance["range_wh"]:
        text += f", likely {likely_wh[0]:.2g} to {likely_wh[1]:.2g} Wh"
    if gaps := provenance["gaps"]:
        seconds = sum(gap["seconds"] for gap in gaps)
        gap_description = f"{seconds:.1f} s of gaps ({gaps[0]['reason']})"
        text += f"; {provenance['bridged_joules']:.3g} J interpolated over {gap_description}"
    if provenance["counts_others"] and provenance["other_cpu_share"] > MAX_OTHER_CPU_FRACTION:
        text += f"; includes other processes, which used {provenance['other_cpu_share']:.0%} of the CPU time"
    if provenance["counts_others"] and provenance["own_wh"] is not None:
        text += f"; an estimated {provenance['own_wh']:.3g} Wh for this process"
    return text


def metered[Function: Callable[..., Any]](
    report: Callable[[Meter], object] = print, **options: Any
) -> Callable[[Function], Function]:
    """Return a decorator that runs each call under a new `Meter(**options)`, and then passes the meter to `report`."""

    @contextmanager
    def meter_and_report() -> Iterator[None]:
        with Meter(**options) as meter, suppress(GeneratorExit):  # a generator may be closed early
            yield
        report(meter)

    def decorate_function(*arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != 1 or not callable(arguments[0]):  # this is a call of the decorated function
            raise TypeError("`@energy.metered` needs brackets; write `@energy.metered()`")
        return _wrap_in_context(meter_and_report, arguments[0])

    return decorate_function


class _SpanScope:
    def __init__(self, create_context: Callable[[], AbstractContextManager[Span]]) -> None:
        self._create_context = create_context

    def __enter__(self) -> Span:
        self._context = self._create_context()
        return self._context.__enter__()

    def __exit__(self, *exception_info: Any) -> None:
        self._context.__exit__(*exception_info)

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        return _wrap_in_context(self._create_context, function)


def _wrap_in_context[Function: Callable[..., Any]](
    create_context: Callable[[], AbstractContextManager[Any]], function: Function
) -> Function:
    """Keep a context open for the entire execution of a function, coroutine, generator or async generator."""

    def run_function(*args: Any, **kwargs: Any) -> Any:
        with create_context():
            return function(*args, **kwargs)

    async def run_coroutine(*args: Any, **kwargs: Any) -> Any:
        with create_context():
            return await function(*args, **kwargs)

    def run_generator(*args: Any, **kwargs: Any) -> Any:
        with create_context():
            return (yield from function(*args, **kwargs))

    async def run_async_generator(*args: Any, **kwargs: Any) -> Any:
        with create_context():
            async with aclosing(function(*args, **kwargs)) as items:
                async for item in items:
                    yield item

    wrapper: Callable[..., Any] = run_function
    if inspect.iscoroutinefunction(function):
        wrapper = run_coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = run_generator
    elif inspect.isasyncgenfunction(function):
        wrapper = run_async_generator
    return cast(Function, wraps(function)(wrapper))


def _poll_probe(probe: Probe, seconds: float) -> EnergyReading:
    try:
        return probe.poll(seconds)
    except (OSError, ValueError) as error:
        return EnergyReading(gap_reason=f"the probe failed: {error}")
