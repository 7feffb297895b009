from datetime import datetime

import pytest

from energy.wall_log import WallLogError, read_wall_log

START = datetime(2027, 1, 13, 14, 5).timestamp()
LOGS = {
    "iso": "timestamp,power_w\n2027-01-13T14:05:00,10.5\n2027-01-13T14:05:02,14.5\n",
    "german": "\ufeffMeter 3000\r\n\r\nDatum;Zeit;Leistung [W];V\r\n"
    "13.01.2027;14:05:00;10,5;230\r\n13.01.2027;14:05:02;14,5;231\r\n",
    "american": "Time\tPower (kW)\tPower Factor\n1/13/2027 2:05:00 PM\t0.0105\t1\n1/13/2027 2:05:02 PM\t0.0145\t1\n",
    "milliseconds": f"time_ms,mW\n{START * 1000:.0f},10500\n{START * 1000 + 2000:.0f},14500\n,\n",
    "units in cells": f'date, power\n{START}, "10.5 W"\n{START + 1},n/a\n{START + 2},0.0145kW\n',
    "units below the names, and a total": f"time,power\ns,kW\n{START},0.0105\n{START + 2},0.0145\nTotal,0.025\n",
    "a counter, newest first": f"time,Energy (Wh)\n{START + 2},{7 + 25 / 3600}\n{START},7\n",
    "one sensor per row": "entity_id,state,last_changed\nsensor.volt,230,2027-01-13 14:05:00\n"
    "sensor.plug_power,10.5,2027-01-13 14:05:00\nsensor.plug_power,14.5,2027-01-13 14:05:02\n",
}


@pytest.mark.parametrize("kind", LOGS)
def test_common_log_formats_give_same_series(tmp_path, kind):
    (tmp_path / "log.csv").write_bytes(LOGS[kind].encode())
    log = read_wall_log(tmp_path / "log.csv")
    assert log.unix_seconds == [START, START + 2]
    assert log.compute_mean_watts(START, START + 2) == pytest.approx(12.5)


def test_interval_outside_log_is_rejected(tmp_path):
    (tmp_path / "log.csv").write_text(LOGS["iso"])
    with pytest.raises(WallLogError, match="does not cover"):
        read_wall_log(tmp_path / "log.csv").compute_mean_watts(START + 3600, START + 3602)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,W\n01/02/2027 10:00:00,5\n01/02/2027 10:00:01,5", "--day-first"),
        ("time;W\n1800000000;1,234\n1800000001;1,250", "decimal separator"),
        ("time,W\n1800000000,1,5\n1800000001,1,5", "more values than"),
        ("time,W\n10:00:00,5\n10:00:01,5", "line 2: .* neither a date"),
        ("time,W\n1800000000,5\n1800000001,five", "line 3: 'five'"),
        ("time,A power,B power\n1800000000,5,6\n1800000001,5,6", "--wall-column: A power, B power"),
        ("time,Wh\n1800000000,5\n1800000001,0", "negative power"),
        ("1800000000,5\n1800000001,5", "no header"),
    ],
)
def test_ambiguous_log_error_names_cause(tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(WallLogError, match=message):
        read_wall_log(tmp_path / "log.csv")
