from ..tuning.conftest import fresh_accelerate  # noqa: F401
