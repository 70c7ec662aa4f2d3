import pytest


@pytest.fixture(params=["triton", "reference"])
def backend(request):
    return request.param
