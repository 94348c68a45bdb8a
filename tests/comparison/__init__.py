"""One billing job on coordinator and on its peers, under the same faults: docs/comparison.md."""
