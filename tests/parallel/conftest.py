from ..tuning.conftest import fresh_accelerate, quick_collections  # noqa: F401
