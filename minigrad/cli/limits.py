"""A slip of the finger is refused at once, and does not fill the memory or run for days."""

import math


def check_range(flag: str, value: float | None, least: int, most: float = math.inf) -> None:
    if value is not None and not least <= value <= most:
        allowed = f"from {least} to {most:,}" if most < math.inf else f"{least} or more"
        raise ValueError(f"{flag} is {allowed}, not {value}")
