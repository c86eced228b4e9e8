"""Why a run ran out of memory."""
