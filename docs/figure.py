"""Draw the README's figure from the demo's result. It needs the figures extra, and Chromium."""

import evaldetect as ed

ed.load_result("runs/demo").plot().write_image("docs/demo.png", width=820, scale=1.5)
