"""The URLs that a drill makes of an operator's."""

import pytest

from coordinator._drills import urls


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("etcd://u:p%40@a,b:1/prod?tls=true", "etcd://u:p%40@127.0.0.1:9/drill?tls=true"),
        (" ZK://[::1] ", "ZK://127.0.0.1:9/drill"),
        ("redis://a/3?namespace=prod&tls=1", "redis://127.0.0.1:9/3?tls=1&namespace=drill"),
        ("postgresql+psycopg://a/db", "postgresql+psycopg://127.0.0.1:9/db?namespace=drill"),
    ],
)
def test_a_borrowed_store_keeps_its_options_and_never_its_namespace(url, expected):
    assert urls.via(urls.in_namespace(url, "drill"), [9]) == expected


def test_a_host_with_no_port_is_relayed_to_the_one_that_the_back_end_would_use():
    assert urls.endpoints("redis://a/0") == [("a", 6379)]
    assert urls.endpoints("redis://a,b:1/0?sentinel=main") == [("a", 26379), ("b", 1)]
