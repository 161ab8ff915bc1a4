"""The HTML report of a long simulated run: its size, and the time and memory to build and to open it."""

import os
import shutil
import subprocess
import sys
import time

from common import OPTAP, Figure, alternate, scratch
from playwright.sync_api import sync_playwright

import optap
from optap.query.excerpts import event_stats

MILLIONS = float(os.environ.get("HTML_REPORT_MILLIONS", 10))
RANKS, TRIAL_STEPS = 4, 4
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FIRST_DRAWN = "() => document.querySelector('.chart[data-drawn]') !== null"
ALL_DRAWN = "() => [...document.querySelectorAll('.chart')].every(box => !box.clientWidth || box.dataset.drawn)"


def simulate(folder, steps):
    """Returns how many events the session has."""
    command = [*OPTAP, "simulate", "transformer", "--ranks", RANKS, "--steps", steps, "-o", folder]
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return event_stats(optap.load(folder).query).events


def build(session, page):
    began = time.monotonic()
    process = subprocess.Popen([*OPTAP, "report", session, "--format", "html", "-o", page], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"optap report {session} --format html failed")
    return time.monotonic() - began, usage


def seconds_to_open(browser, path):
    """Until the first chart is drawn, by when the tables work, and until all are."""
    page = browser.new_page()
    began = time.monotonic()
    page.goto(path.as_uri(), timeout=0)
    seconds = []
    for condition in (FIRST_DRAWN, ALL_DRAWN):
        page.wait_for_function(condition, timeout=0)
        seconds.append(time.monotonic() - began)
    page.close()
    return seconds


def measure(rounds):
    with scratch() as folder, sync_playwright() as playwright:
        per_step = simulate(folder / "short", TRIAL_STEPS) / TRIAL_STEPS
        events = simulate(folder / "long", int(MILLIONS * 1e6 / per_step) + 1)
        short_s, _ = build(folder / "short", folder / "short.html")
        long_s, usage = build(folder / "long", folder / "long.html")
        report = f"HTML report, {events / 1e6:.1f} M events"
        yield Figure(f"{report}: size", (folder / "long.html").stat().st_size / 1e6, "MB", 10)
        detail = f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU; {short_s:.1f} s for {TRIAL_STEPS} steps"
        yield Figure(f"{report}: time to build", long_s, "s", detail=detail)
        yield Figure(f"{report}: peak memory", usage.ru_maxrss / 1e3, "MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        opening = alternate(
            rounds,
            short=lambda: seconds_to_open(browser, folder / "short.html"),
            long=lambda: seconds_to_open(browser, folder / "long.html"),
        )
        for at, what in enumerate(["time until usable", "time to draw it all"]):
            detail = f"{opening['short'][at]:.1f} s for {TRIAL_STEPS} steps"
            yield Figure(f"{report}: {what}", opening["long"][at], "s", detail=detail)
