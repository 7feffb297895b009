import csv
import dataclasses

import pytest
from helpers import require_package, run_python

from energy import Span
from energy.emissions import write_emissions


@pytest.fixture
def emissions_row(tmp_path):
    write_emissions(tmp_path / "emissions.csv", Span("=1+1", seconds=100, joules=7200), grams_co2_per_kwh=50)
    (row,) = csv.DictReader((tmp_path / "emissions.csv").read_text().splitlines())
    return row


@pytest.mark.parametrize(
    ("column", "value"),
    [("energy_consumed", "0.002"), ("cpu_power", "72.0"), ("emissions", "0.0001"), ("project_name", "'=1+1")],
)
def test_emissions_csv_values(emissions_row, column, value):
    assert emissions_row[column] == value


@require_package("codecarbon")
def test_codecarbon_can_append_to_emissions_csv(emissions_row, tmp_path):
    from codecarbon.output_methods.emissions_data import EmissionsData
    from codecarbon.output_methods.file import FileOutput

    assert list(emissions_row) == [field.name for field in dataclasses.fields(EmissionsData)]
    assert FileOutput("emissions.csv", str(tmp_path)).has_valid_headers(EmissionsData(**emissions_row))


@require_package("codecarbon")
def test_codecarbon_probe_ignores_network_configuration(tmp_path):
    urls = "".join(f"{key}=http://127.0.0.1:9\n" for key in ("api_endpoint", "prometheus_url", "emissions_endpoint"))
    options = (
        "save_to_api=true\noutput_methods=api,prometheus,csv\nco2_signal_api_token=x\nuse_national_grid_eso_api=true\n"
    )
    (tmp_path / ".codecarbon.config").write_text(f"[codecarbon]\n{urls}{options}country_iso_code=GBR\n")
    code = """
import sys, time, energy
def block_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event)
        raise OSError("blocked by the test")
sys.addaudithook(block_network)
with energy.Meter("codecarbon", tdp_watts=45) as meter:
    time.sleep(0.3)
assert meter.joules > 0
assert not meter.measured
"""
    process = run_python(code, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert not process.stdout
    assert [path.name for path in tmp_path.iterdir()] == [".codecarbon.config"]
