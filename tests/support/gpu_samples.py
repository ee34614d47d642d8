"""Synthetic files of GPU samples, and runs to go with them. Times are in seconds."""

import json

from tests.support.served_steps import Served

HOST = "node"
SECOND = 10**9
DESCRIBED = {"name": "Synthetic", "max_sm_clock_mhz": 2000, "default_power_limit_mw": 300_000}
DESCRIBED |= {"max_pcie_generation": 5, "max_pcie_width": 16, "nvlinks": None}
HEALTHY = {"utilisation_percent": 95, "sm_clock_mhz": 1900, "power_limit_mw": 300_000}
HEALTHY |= {"temperature_c": 60, "throttle_reasons": [], "pcie_generation": 5, "pcie_width": 16}


def gpu(seconds=range(10**6), described=None, always=None, **readings):
    """It gives `readings` in those seconds, and is healthy in the others."""
    return described or {}, lambda time: (always or {}) | (readings if time in seconds else {})


def lines_of(*gpus, seconds=range(30), host=HOST):
    """GPU i holds pid i + 1, as rank i of `Served` has, unless its readings say otherwise."""
    described = [
        {"gpu": i, "uuid": f"GPU-{host}{i}", "pci_bus_id": f"0:{i}"} | DESCRIBED | own
        for i, (own, _) in enumerate(gpus)
    ]
    records = [{"record": "host", "schema": 1, "host": host, "gpus": described}]
    for time in seconds:
        for i, (_, readings) in enumerate(gpus):
            place = {"record": "sample", "time_ns": time * SECOND + 5, "gpu": i, "pids": [i + 1]}
            records.append(place | HEALTHY | readings(time))
    return [json.dumps(record).encode() + b"\n" for record in records]


def serving(rank=0, seconds=20, collectives=4, **process):
    """Decodes from second 1, in steps of 0.1 s that are not timed."""
    served = Served(rank, **{"host": HOST, "group": 0, "device": rank} | process)
    served.steps(seconds * 10, period=100_000)
    for call in served.calls:
        call["collectives"] = collectives
    return served
