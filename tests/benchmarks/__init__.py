"""Benchmarks, each beside its peer in the same run: `python -m tests.benchmarks --help`.

A topic is a module here whose name has no leading underscore, with a function `run(bench)`.
"""
