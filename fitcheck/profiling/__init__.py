"""A user's own model: tracing, timing and operator benchmarks."""

from fitcheck.workload.libraries import import_libraries

import_libraries()
