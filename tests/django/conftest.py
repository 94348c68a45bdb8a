import pytest

from coordinator.fences import DjangoFence
from tests.django.project import alias
from tests.support.databases import db  # noqa: F401


@pytest.fixture
def shop(db):  # noqa: F811
    with alias(db.url):
        yield DjangoFence()
