"""`fitcheck` and `python -m fitcheck`."""

import os
import sys
from contextlib import suppress


def main() -> None:
    try:
        _start()
    except KeyboardInterrupt:  # While the command line itself was being imported.
        raise SystemExit(130) from None
    except Exception:  # A broken installation, or no stream to complain on. Python's own 1 would say "does not fit".
        with suppress(Exception):
            sys.excepthook(*sys.exc_info())
        os._exit(2)


def _start() -> None:
    from fitcheck.worker import client

    if client.is_wanted(sys.argv[1:]) and (exit_code := client.ask(sys.argv[1:])) is not None:
        sys.exit(exit_code)
    from fitcheck.cli.main import main as answer_here

    answer_here()


if __name__ == "__main__":
    main()
