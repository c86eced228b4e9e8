"""A headless Chromium or Chrome that can reach no host."""

import os
import shutil
import subprocess
import tempfile

PROGRAM = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser", "chrome"))), None)


def visit(page, action="--dump-dom", size=(1000, 800), dark=False):
    """The finished process: the DOM is on stdout, the page's console on stderr."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        options = [
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--hide-scrollbars",
            "--enable-logging=stderr",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--virtual-time-budget=5000",
            f"--user-data-dir={home}",
            f"--window-size={size[0]},{size[1]}",
            f"--blink-settings=preferredColorScheme={int(not dark)}",
            *["--no-sandbox"] * (os.name == "posix" and os.geteuid() == 0),  # It will not start as root otherwise.
        ]
        return subprocess.run(
            [PROGRAM, *options, action, page.as_uri()], capture_output=True, encoding="utf-8", timeout=120, check=True
        )
