"""The real server around a program that needs no torch. It holds one library, `held`."""

import os
import sys
import time
from pathlib import Path

from fitcheck.worker.freshness import Freshness
from fitcheck.worker.protocol import describe_setup
from fitcheck.worker.server import Server


def program(arguments):
    print("warm", held.VERSION, Path.cwd().name, os.environ.get("FITCHECK_GPUS"), flush=True)
    if "--explain" in arguments:  # A question that takes for ever.
        try:
            print(os.getpid(), file=sys.stderr, flush=True)
            while True:
                time.sleep(0.05)
        except KeyboardInterrupt:
            return 130
    return 3


freshness = Freshness()
import held  # noqa: E402

freshness.note_imports()
server = Server(describe_setup(), freshness, program)
print("listening", flush=True)
server.serve(float(sys.argv[1]))
