"""Runs a Workload on tensors that hold no data and records a Tape."""

from fitcheck.workload.libraries import import_libraries

import_libraries()
