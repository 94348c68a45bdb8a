"""Every store, held to the one contract. Pick one with `-k etcd`."""

import pytest

from coordinator.testing import conformance


class TestEmbedded(conformance.Conformance):
    @pytest.fixture(params=["memory", "sqlite"])
    def store_at(self, request, tmp_path):
        return {
            "memory": "memory://{}".format,
            "sqlite": f"sqlite:///{tmp_path}/store.db?namespace={{}}".format,
        }[request.param]


class TestServers(conformance.NetworkConformance):
    @pytest.fixture(params=["etcd", "zookeeper", "postgresql", "mysql", "redis"])
    def store_at(self, request):
        return request.getfixturevalue(request.param).url
