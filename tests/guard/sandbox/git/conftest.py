import pytest


@pytest.fixture(params=["bubblewrap", "Landlock"])
def kind(request):
    return request.param
