"""The two Hypothesis profiles.

`quick` is seeded, so every run draws the same few cases. `thorough` draws fresh ones.
"""

from hypothesis import HealthCheck, settings

THOROUGH_EXAMPLES = 200


def register_profiles():
    common = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", derandomize=True, max_examples=25, **common)
    settings.register_profile(
        "thorough", derandomize=False, max_examples=THOROUGH_EXAMPLES, print_blob=True, **common
    )
    settings.load_profile("quick")


def examples(count, *, split=1, **options):
    """Settings that draw `count` cases in the quick profile, and at least 200 in the thorough.

    A property that is parametrized `split` ways shares those 200 among them.
    """
    if settings().max_examples == THOROUGH_EXAMPLES:
        count = max(count, -(-THOROUGH_EXAMPLES // split))
    return settings(max_examples=count, **options)
