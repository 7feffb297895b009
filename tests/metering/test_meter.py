import asyncio
import shutil
import subprocess
import sys
import threading

import pytest
from helpers import run_python, wait_until

import energy
from energy import Meter, open_probe
from energy.host import MachineCpuTime

TEN_WATTS = {"intel-rapl:0": ("package-0", 10)}
COUNTER_FAILURES = {
    "was reset": lambda tree: tree.reset_counters(),
    "jumped": lambda tree: tree.readings_uj.update({"intel-rapl:0": 10**11}),
    "stalled": lambda tree: tree.watts.update({"intel-rapl:0": 0}),
    "could not be read": lambda tree: shutil.rmtree((tree.root / "intel-rapl:0").resolve()),
    "wrapped more than once": lambda tree: tree.advance_clock(20_000),
}


def poll_for_seconds(tree, meter, seconds):
    for _ in range(seconds):
        tree.advance_clock(1)
        meter.poll()


def get_span_joules(meter):
    return {path: span.joules for path, span in meter.spans.items()}


def test_spans_nest_and_accumulate(make_powercap_tree):
    tree = make_powercap_tree(TEN_WATTS)
    with tree.create_meter(open_probe) as meter:
        run_step = meter.span("step")(lambda: tree.advance_clock(1))
        with meter.span("outer"):
            tree.advance_clock(1.5)
            run_step()
            run_step()
        run_step()
    assert get_span_joules(meter) == {"outer": 35, "outer/step": 20, "step": 10}
    assert meter.wh == 45 / 3600


def test_trace_records_power_of_each_interval(make_powercap_tree):
    tree = make_powercap_tree(TEN_WATTS)
    with tree.create_meter(open_probe, trace=True) as meter:
        poll_for_seconds(tree, meter, 3)
    assert [point.watts for point in meter.trace] == pytest.approx([10] * 3)


def test_metered_decorator_returns_result_and_reports_meter():
    meters = []
    assert energy.metered(meters.append, probe="estimate")(lambda value: value + 1)(1) == 2
    assert "estimated (estimate)" in str(meters[0])


def test_span_covers_entire_generator(make_powercap_tree):
    tree = make_powercap_tree(TEN_WATTS)
    with tree.create_meter(open_probe) as meter:

        @meter.span("generator")
        def generate_steps():
            yield tree.advance_clock(1)
            yield tree.advance_clock(1)

        list(generate_steps())
    assert get_span_joules(meter) == {"generator": 20}


def test_asyncio_tasks_have_separate_span_paths(make_powercap_tree):
    tree = make_powercap_tree(TEN_WATTS)
    with tree.create_meter(open_probe) as meter:

        async def run_task(name):
            with meter.span(name):
                await asyncio.sleep(0)
                tree.advance_clock(1)

        @meter.span("both")
        async def run_both():
            await asyncio.gather(run_task("a"), run_task("b"))

        asyncio.run(run_both())
    assert get_span_joules(meter) == {"both": 20, "both/a": 10, "both/b": 20}


@pytest.mark.parametrize("reason", COUNTER_FAILURES)
def test_meter_interpolates_invalid_counter_readings(make_powercap_tree, reason):
    tree = make_powercap_tree()
    with tree.create_meter(open_probe, trace=True) as meter:
        with meter.span("valid") as valid_span:
            poll_for_seconds(tree, meter, 5)
        COUNTER_FAILURES[reason](tree)
        poll_for_seconds(tree, meter, 5)
    (gap,) = meter.total.gaps
    assert reason in gap.reason
    assert meter.total.watts == pytest.approx(21.35)
    assert meter.total.interpolated_joules == pytest.approx(21.35 * gap.seconds)
    assert None in [point.watts for point in meter.trace]
    assert valid_span.measured
    assert "estimated" in str(meter)


def test_suspend_is_recorded_as_gap(make_powercap_tree, monkeypatch):
    tree = make_powercap_tree()
    with tree.create_meter(open_probe) as meter:
        poll_for_seconds(tree, meter, 2)
        monkeypatch.setattr("energy.host.read_suspended_seconds", lambda: 1e9)
        poll_for_seconds(tree, meter, 2)
    assert [gap.reason for gap in meter.total.gaps] == ["the machine was suspended"]


def test_polling_thread_exists_only_while_meter_runs(make_powercap_tree):
    tree, thread_count = make_powercap_tree(), threading.active_count()
    meter = Meter(poll_seconds=0.03, trace=True)
    assert threading.active_count() == thread_count
    with tree.run_in_real_time(), meter:
        wait_until(lambda: len(meter.trace) >= 3)
    assert threading.active_count() == thread_count


def test_cpu_time_of_other_processes_is_reported(monkeypatch):
    readings = [MachineCpuTime(0, 0, 0)]
    monkeypatch.setattr("energy.host.read_machine_cpu_time", lambda: readings[-1])
    with Meter("estimate") as meter:
        readings.append(MachineCpuTime(1000, 1000, 0))
    assert "other processes, which used 100%" in str(meter)


def test_cpu_time_of_running_child_is_counted_once():
    code = "import time\nwhile time.process_time() < 0.4: pass\nprint(flush=True); input()"
    with (
        Meter("curve") as meter,
        subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child,
    ):
        child.stdout.readline()
        seconds_while_running = meter.take_snapshot()[""].cpu_seconds
        child.communicate(b"\n")
    assert 0.35 < seconds_while_running <= meter.total.cpu_seconds < seconds_while_running + 0.3


def test_forked_child_cannot_open_span():
    code = """
import os, energy
with energy.Meter("curve") as meter:
    if not os.fork():
        with meter.span("child"): pass
    os.wait()
"""
    assert "belongs to the parent process" in run_python(code).stderr


def test_metered_without_brackets_names_the_fix():
    with pytest.raises(TypeError, match=r"write `@energy.metered\(\)`"):
        energy.metered(lambda: None)()
