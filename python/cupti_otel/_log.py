"""Our failures are reported once, and never raised."""

import os

_said: set[str] = set()


def warn(consequence: str, cause: Exception) -> None:
    if consequence in _said or os.environ.get("CUPTI_OTEL_LOG_LEVEL", "").lower() == "off":
        return
    _said.add(consequence)
    try:  # noqa: SIM105
        # `sys.stderr` may be the program's own object, or None.
        os.write(2, f"cupti-otel: {consequence}, and the program runs on: {cause!a}\n".encode())
    except OSError:
        pass
