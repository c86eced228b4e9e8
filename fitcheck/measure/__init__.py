"""Runs a Workload on a real device, phase by phase."""

from fitcheck.workload.libraries import import_libraries

import_libraries()
