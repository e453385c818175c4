"""A real browser, for the tests of the timeline and of the site.

It needs selenium, and chromium and chromedriver on the PATH.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""


@contextmanager
def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in *FLAGS.split(), f"--user-data-dir={profile}":
            options.add_argument(flag)
        if hasattr(os, "geteuid") and os.geteuid() == 0:  # it does not start as root otherwise
            options.add_argument("--no-sandbox")
        # With the driver's path given, selenium downloads nothing.
        service = webdriver.ChromeService(shutil.which("chromedriver"))
        with webdriver.Chrome(options, service) as browser:
            yield browser


def resize(browser, width, height, scale=1):
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def wait_for(browser, script):
    """Until the JavaScript returns something true, which is returned."""
    from selenium.webdriver.support.wait import WebDriverWait

    waiting = WebDriverWait(browser, 60, poll_frequency=0.05)
    return waiting.until(lambda _: browser.execute_script(script))


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return browser.execute_script(script, selector)


def find(browser, selector):
    return browser.find_element("css selector", selector)


def press(browser, *names):
    from selenium.webdriver import ActionChains, Keys

    ActionChains(browser).send_keys(*(getattr(Keys, name) for name in names)).perform()
