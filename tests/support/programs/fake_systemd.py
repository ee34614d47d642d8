"""Imitates `systemctl show` and `journalctl --output=json`, by the name that it is run under.

$FAKE_SYSTEMD is a JSON file with one unit: its scope, name, properties and journal.
"""

import json
import os
import sys
import time

with open(os.environ["FAKE_SYSTEMD"]) as file:
    unit = json.load(file)
program, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
options = dict(argument.partition("=")[::2] for argument in arguments)
if unit.get("hangs") == program:
    time.sleep(600)

if program == "systemctl":
    assert "show" in arguments and arguments[-2] == "--"
    is_there = arguments[-1] == unit["name"] and ("--user" in options) == unit["user"]
    shown = {"LoadState": "loaded"} | unit["properties"] if is_there else {"LoadState": "not-found"}
    for name in options["--property"].split(","):
        print(f"{name}={shown.get(name, '')}")
elif options.get("--user-unit" if unit["user"] else "--unit") == unit["name"]:
    for index, (invocation, line) in enumerate(unit["journal"]):
        is_new = index > int(options.get("--after-cursor", -1))
        if is_new and options.get("_SYSTEMD_INVOCATION_ID", invocation) == invocation:
            moment = str(time.time_ns() // 1000)
            print(
                json.dumps(
                    {"__CURSOR": str(index), "__REALTIME_TIMESTAMP": moment, "MESSAGE": line}
                )
            )
