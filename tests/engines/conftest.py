import pytest


@pytest.fixture(autouse=True)
def _engines_get_sparse_tables(_stays_sparse):
    pass
