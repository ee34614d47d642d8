"""Headless Chromium, which can resolve no host and downloads nothing."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.common import only_in_a_full_run, real_program

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    *("--disable-dev-shm-usage", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
)


@contextmanager
def chromium():
    only_in_a_full_run("pages in a browser")
    os.environ.update(SE_AVOID_STATS="true", SE_OFFLINE="true")
    options = webdriver.ChromeOptions()
    options.binary_location = real_program("chromium", "chromium-browser", "google-chrome")
    for flag in (*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(real_program("chromedriver"))) as driver:
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def command(self, name, **arguments):
        return self.driver.execute_cdp_cmd(name, arguments)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.command("Emulation.setDeviceMetricsOverride", **size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.command("Emulation.setEmulatedMedia", features=features)

    def open(self, path, scheme="light", width=1200, scripts=True):
        self.driver.get("about:blank")
        self.resize(width, 900)
        self.prefer(scheme)
        self.command("Emulation.setScriptExecutionDisabled", value=not scripts)
        self.complaints(), self.requests()
        self.driver.get(Path(path).resolve().as_uri())
        if scripts:
            state = self.until("return document.documentElement.dataset.charts")
            assert state == "drawn", self.complaints()

    def until(self, script):
        return WebDriverWait(self.driver, 60, 0.02).until(lambda _: self.run(script))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def complaints(self):
        """All that reached the console since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def requests(self):
        """Since the last call, without those for data in the page itself."""
        log = self.driver.get_log("performance")
        events = [json.loads(entry["message"])["message"] for entry in log]
        sent = [event for event in events if event["method"] == "Network.requestWillBeSent"]
        addresses = [event["params"]["request"]["url"] for event in sent]
        return [address for address in addresses if not address.startswith("data:")]
