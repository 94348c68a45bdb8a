"""The released commit, run beside today's code. These tests use only public names."""
