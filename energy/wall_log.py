"""Parsing a wall power meter's CSV log."""

import csv
import io
import math
import os
import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import median

import dateutil.parser

MAX_FILE_BYTES = 256 * 2**20

_WATTS_PER_UNIT = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "mw": 1e-3}
_JOULES_PER_UNIT = {"j": 1.0, "joules": 1.0, "ws": 1.0, "kj": 1e3, "mwh": 3.6, "wh": 3600.0, "kwh": 3.6e6}
_TIME_WORDS = {"time", "timestamp", "date", "datetime", "epoch", "unix", "changed", "zeit", "datum", "uhrzeit"}
_NOT_ACTIVE_POWER_WORDS = {"factor", "apparent", "reactive", "va", "var", "max", "min", "peak", "limit"}
_MISSING_VALUES = {"", "-", "--", "n/a", "na", "nan", "null", "unknown", "unavailable"}
_SUMMARY_ROW_LABELS = {"total", "sum", "average", "mean", "min", "max"}
_NUMBER_WITH_UNIT = re.compile(r"([-+]?[\d.,' \u00a0\u202f]*\d(?:[eE][-+]?\d+)?)\s*([a-zA-Z]*)")

type _Rows = list[tuple[int, list[str]]]  # line number and cells


class WallLogError(ValueError):
    """The log is malformed or ambiguous, or does not cover the requested time."""


@dataclass(frozen=True)
class WallLog:
    """Power over time. `watts[i]` is the mean between `unix_seconds[i]` and `unix_seconds[i + 1]`."""

    unix_seconds: list[float]
    watts: list[float]

    def compute_mean_watts(self, start_unix: float, end_unix: float) -> float:
        """Return the time-weighted mean power of an interval."""
        times = self.unix_seconds
        period_seconds = median(later - earlier for earlier, later in pairwise(times))
        if start_unix < times[0] - 2 * period_seconds or end_unix > times[-1] + 2 * period_seconds:
            first, last, start, end = map(_format_time, (times[0], times[-1], start_unix, end_unix))
            raise WallLogError(f"the log runs from {first} to {last}, and does not cover {start} to {end}")
        joules = seconds = 0.0
        for index in range(max(bisect(times, start_unix) - 1, 0), min(bisect(times, end_unix), len(self.watts))):
            if times[index + 1] - times[index] > max(10 * period_seconds, 5):
                gap_start, gap_end = map(_format_time, times[index : index + 2])
                raise WallLogError(f"the log has no readings from {gap_start} to {gap_end}")
            overlap_seconds = min(times[index + 1], end_unix) - max(times[index], start_unix)
            joules, seconds = joules + self.watts[index] * overlap_seconds, seconds + overlap_seconds
        if seconds <= 0:
            raise WallLogError(f"the log has no reading near {_format_time(start_unix)}")
        return joules / seconds


def read_wall_log(path: str | os.PathLike[str], column: str | None = None, day_first: bool | None = None) -> WallLog:
    """Return the power series. `column` selects one of several, and `day_first` resolves dates like 01/02/2027."""
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise WallLogError(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB; export a shorter period")
        header, rows = _parse_table(Path(path).read_text(encoding="utf-8-sig"))
        name, column_index, rows = _select_series(header, rows, column)
        rows = [(line, row) for line, row in rows if row[column_index].lower() not in _MISSING_VALUES]
        values, unit = _parse_values(rows, column_index, name)
        readings = sorted(dict(zip(_parse_times(header, rows, day_first), values, strict=True)).items())
        if len(readings) < 2:
            raise WallLogError(f"expected readings at two or more times, got {len(readings)}")
        watts = [
            (before + after) / 2 * _WATTS_PER_UNIT[unit]
            if unit in _WATTS_PER_UNIT
            else (after - before) * _JOULES_PER_UNIT[unit] / (end - start)
            for (start, before), (end, after) in pairwise(readings)
        ]
        if min(watts) < 0:
            min_time = readings[watts.index(min(watts))][0]
            raise WallLogError(f"column {name!r} gives negative power at {_format_time(min_time)}")
    except UnicodeDecodeError as error:
        raise WallLogError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from error
    except (OSError, csv.Error, WallLogError) as error:
        raise WallLogError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return WallLog([time for time, _ in readings], watts)


def _format_time(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds).isoformat(" ", "seconds")


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def _is_time_column(name: str) -> bool:
    return not _TIME_WORDS.isdisjoint(_split_words(name))


def _is_value_column(name: str) -> bool:
    return bool(_detect_unit(name)) or name.lower() in ("value", "state")


def _detect_unit(name: str) -> str | None:
    words = _split_words(name)
    units = [word for word in words if word in _WATTS_PER_UNIT or word in _JOULES_PER_UNIT]
    return units[-1] if units else "w" if {"power", "apower", "leistung"}.intersection(words) else None


def _parse_table(text: str) -> tuple[list[str], _Rows]:
    """The header is the first row with a time column and a value column. Meters often write title rows above it."""
    lines = io.StringIO(text).readlines()
    for index, line in enumerate(lines[:100]):
        delimiter = max(";\t,|", key=lambda candidate: len(next(csv.reader([line], delimiter=candidate), [])))
        header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        if any(map(_is_time_column, header)) and any(map(_is_value_column, header)):
            reader = csv.reader(lines[index + 1 :], delimiter=delimiter, skipinitialspace=True)
            rows = [(index + 1 + reader.line_num, [cell.strip() for cell in row]) for row in reader]
            rows = [(number, row) for number, row in rows if any(row) and row != header and row[0][:1] != "#"]
            rows = [(number, row) for number, row in rows if row[0].lower() not in _SUMMARY_ROW_LABELS]
            has_unit_row = (
                rows and not any(map(str.isdigit, "".join(rows[0][1]))) and any(map(_detect_unit, rows[0][1]))
            )
            if has_unit_row:
                header = [f"{name} {unit}".strip() for name, unit in zip_longest(header, rows.pop(0)[1], fillvalue="")]
            if long_rows := [number for number, row in rows if any(row[len(header) :])]:
                raise WallLogError(f"line {long_rows[0]} has more values than the {len(header)} columns of the header")
            return header, [(number, row + [""] * (len(header) - len(row))) for number, row in rows]
    raise WallLogError("no header row has both a time column and a power (W) or energy (Wh) column")


def _select_series(header: list[str], rows: _Rows, column: str | None) -> tuple[str, int, _Rows]:
    """Return the name, column index and rows of the power series, from a table in wide or long format."""
    lowercase = [name.lower() for name in header]
    value_index = next((lowercase.index(name) for name in ("value", "state") if name in lowercase), -1)
    sensor_indices = (lowercase.index(name) for name in ("metric_id", "entity_id", "metric") if name in lowercase)
    sensor_index = next(sensor_indices, -1)
    is_long_format = min(value_index, sensor_index) >= 0
    names = list(dict.fromkeys(row[sensor_index] for _, row in rows)) if is_long_format else header
    candidates = [
        name for name in names if _detect_unit(name) and _NOT_ACTIVE_POWER_WORDS.isdisjoint(_split_words(name))
    ]
    power_names = [name for name in candidates if _detect_unit(name) in _WATTS_PER_UNIT]
    selected = [name for name in names if name == column] if column else power_names or candidates
    if len(selected) != 1:
        raise WallLogError(f"select the power column with --wall-column: {', '.join(selected or names)}")
    if is_long_format:
        return selected[0], value_index, [(line, row) for line, row in rows if row[sensor_index] == selected[0]]
    return selected[0], header.index(selected[0]), rows


def _parse_values(rows: _Rows, column_index: int, name: str) -> tuple[list[float], str]:
    """Return the values, converted to the unit of the first row, and that unit."""
    texts, units = [], []
    for line, row in rows:
        match = _NUMBER_WITH_UNIT.fullmatch(row[column_index])
        unit = match and (match[2].lower() or _detect_unit(name))
        if not match or unit not in _WATTS_PER_UNIT | _JOULES_PER_UNIT:
            raise WallLogError(
                f"line {line}: {row[column_index]!r} in column {name!r} is not a number in W, kW, Wh, kWh or J"
            )
        texts.append(re.sub(r"[' \u00a0\u202f]", "", match[1]))
        units.append(str(unit))
    scales = _WATTS_PER_UNIT if units and units[0] in _WATTS_PER_UNIT else _JOULES_PER_UNIT
    if not units or not scales.keys() >= set(units):
        raise WallLogError(f"column {name!r} is empty, or mixes power and energy units")

    interpretations = []
    for decimal, grouping in (".,", ",."):
        pattern = rf"[-+]?(\d*|[1-9]\d{{0,2}}([{grouping}]\d{{3}})+)([{decimal}]\d+)?([eE][-+]?\d+)?"
        if all(re.fullmatch(pattern, text) for text in texts):
            interpretations.append([float(text.replace(grouping, "").replace(decimal, ".")) for text in texts])
    comma_text = next((text for text in texts if "," in text), None)
    if not interpretations or (comma_text and len(interpretations) == 2) or not math.isfinite(sum(interpretations[0])):
        raise WallLogError(
            f"the decimal separator in {comma_text or texts[0]!r} is ambiguous; save the log with decimal points"
        )
    scaled = [value * scales[unit] / scales[units[0]] for value, unit in zip(interpretations[0], units, strict=True)]
    return scaled, units[0]


def _parse_times(header: list[str], rows: _Rows, day_first: bool | None) -> list[float]:
    """Return Unix seconds, from one timestamp column or from a date column and a time column."""
    columns = [index for index, name in enumerate(header) if _is_time_column(name)]
    timestamp_columns = [index for index in columns if re.search(r"\d{9}|\d[ T,]+\d+:\d", rows[0][1][index])]
    texts = [(line, " ".join(row[index] for index in timestamp_columns[:1] or columns[:2])) for line, row in rows]
    numeric_dates = [match for _, text in texts if (match := re.match(r"(\d\d?)[-/](\d\d?)[-/]\d", text))]
    if day_first is None and any(int(match[1]) != int(match[2]) for match in numeric_dates):
        first_is_day, second_is_day = (any(int(match[group]) > 12 for match in numeric_dates) for group in (1, 2))
        if first_is_day == second_is_day:
            raise WallLogError(
                f"line {texts[0][0]}: the date {texts[0][1]!r} is ambiguous; pass --day-first or --month-first"
            )
        day_first = first_is_day

    parsers: list[Callable[[str], float]] = [
        _parse_unix_time,
        lambda text: datetime.fromisoformat(text).timestamp(),
        lambda text: _parse_datetime(text, not text[:4].isdigit() and (bool(day_first) or not numeric_dates)),
    ]
    times = []
    for line, text in texts:
        for parse in parsers:
            try:
                times.append(parse(text))
                break
            except ValueError, OverflowError:
                continue
        else:
            raise WallLogError(f"line {line}: {text!r} is neither a date with a time nor a Unix timestamp")
    if not all(0 < time < 1e10 for time in times) or len(set(times)) < len(times) / 2:
        raise WallLogError("its timestamps are out of range or mostly repeated; export them with a finer resolution")
    return times


def _parse_unix_time(text: str) -> float:
    number = float(text.replace(",", "."))
    for units_per_second in (1, 1e3, 1e6, 1e9):
        if 1e9 <= number / units_per_second < 1e10:
            return number / units_per_second
    raise ValueError(text)


def _parse_datetime(text: str, day_first: bool) -> float:
    """dateutil fills missing fields from a default, so parsing with two defaults detects a missing date."""
    first, second = (dateutil.parser.parse(text, default=datetime(2000 + n, n, n), dayfirst=day_first) for n in (1, 3))
    if first != second:
        raise ValueError(text)
    return first.timestamp()
