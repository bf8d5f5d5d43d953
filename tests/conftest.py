"""Properties are seeded and quick. `--hypothesis-profile=long` hunts with fresh examples."""

import gc

from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=500, derandomize=False
)
settings.load_profile("quick")


def pytest_collection_finish():
    """The collector need not go through the libraries and the tests themselves again and again."""
    gc.freeze()
