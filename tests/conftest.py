"""Properties are seeded and quick. `--hypothesis-profile=long` hunts with fresh examples."""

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
