"""Chromium's headless shell, which takes a fraction of the CPU that the whole browser does."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PROGRAM = "chromium-headless-shell"
# Otherwise each frame is drawn through an emulated GPU.
FLAGS = ["--disable-gpu", "--disable-software-rasterizer"]


@contextmanager
def chromium():
    """Playwright leaves a loop running in this thread, so this must end before other tests run."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(PROGRAM), args=FLAGS)
