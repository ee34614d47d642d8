"""Headless Chromium, which can resolve no host and downloads nothing."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.common import real_program

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    *("--disable-dev-shm-usage", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
)


@contextmanager
def chromium():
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

    def drawn(self):
        return self.run("""return [...document.querySelectorAll(".chart")]
            .filter((chart) => chart.querySelector(".point path, path.point, .hm image"))
            .map((chart) => chart.id.slice(6))""")

    def plotted(self, chart, expression):
        """An expression of the chart's `data` and `layout`."""
        return self.run(f"const {{data, layout}} = byId('chart-{chart}'); return {expression}")

    def table(self, selector):
        """Each row's other cells, by its first."""
        script = """return [...document.querySelectorAll(arguments[0] + " tr")]
            .map((row) => [...row.cells].map((cell) => cell.textContent.trim()))"""
        return {first: rest for first, *rest in self.run(script, selector)}

    def point_at(self, element, across=0.5, down=0.5):
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        x, y = (
            round((share - 0.5) * element.rect[side])
            for share, side in ((across, "width"), (down, "height"))
        )
        return ActionChains(self.driver, duration=0).move_to_element_with_offset(element, x, y)

    def hover(self, chart, element, *where):
        self.point_at(self.find("h1")).perform()
        self.until("return !document.querySelector('.hovertext')")
        self.point_at(element, *where).perform()
        return self.until(
            f"return document.querySelector('#chart-{chart} .hovertext')?.textContent"
        )

    def opened(self, index=None):
        """Waits until the chosen step's detail has the focus, and gives its title."""
        self.until(f"""return document.activeElement.id === "step-title"
            && page.chosen.index === ({json.dumps(index)} ?? page.chosen.index)""")
        return self.find("#step-title").text

    def open_step(self, link):
        self.run("document.activeElement.blur()")
        self.point_at(self.find(link)).click().perform()
        return self.opened()

    def go_to_step(self, index):
        self.find("#timeline-step").send_keys(Keys.CONTROL, "a", Keys.NULL, str(index), Keys.ENTER)
        return self.opened(index)

    def read_by_keyboard(self, chart, keys):
        """What the chart's readout says after each key."""
        element, said = self.find(f"#chart-{chart}"), []
        for key in keys:
            element.send_keys(key)
            said.append(self.find(f"#readout-{chart}").text)
        return said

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
