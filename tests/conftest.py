import pytest
from hypothesis import HealthCheck, settings

# No deadline: the first example of a test may have to compile kernels.
settings.register_profile(
    "fastml", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fastml")


@pytest.fixture
def _stays_sparse(monkeypatch):
    """Let small, well filled tables reach the sparse kernels."""
    monkeypatch.setattr("fastml._core.density.LEAST_FILL", 2)
