"""A password with a character that was not percent-encoded is refused, and never shown."""

import pytest

from coordinator import ConfigError
from coordinator.fences import RedisFence, SqlFence


@pytest.mark.parametrize(
    ("fence", "url"),
    [
        (SqlFence, "postgresql://app:a@hunter2?b@127.0.0.1/bank"),
        (SqlFence, "postgresql://app:a@hunter2/b@127.0.0.1/bank"),
        (SqlFence, "postgresql://127.0.0.1:5432/bank?password=a@hunter2"),
        (RedisFence, "redis://:hunter2#b@127.0.0.1/0"),
    ],
)
def test_a_password_is_not_taken_for_a_host_or_port(fence, url):
    with pytest.raises(ConfigError, match="percent-encode") as raised:
        fence(url)
    assert "hunter2" not in str(raised.value)


def test_an_at_sign_may_stand_in_a_user_or_an_option():
    fence = SqlFence("postgresql://app@corp:a%40b@127.0.0.1/bank?application_name=web@1")
    assert "@127.0.0.1/bank" in repr(fence)
