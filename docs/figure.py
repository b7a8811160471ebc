"""Draw the README's figure from the demo's result. It needs the dev extra, and Chromium."""

import shutil

from playwright.sync_api import sync_playwright

import evaldetect as ed

figure = ed.load_result("runs/demo").plot()
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 820, "height": 900}, device_scale_factor=1.5)
    page.set_content(figure.to_html(config={"displayModeBar": False}))
    page.locator(".main-svg").first.screenshot(path="docs/demo.png")
