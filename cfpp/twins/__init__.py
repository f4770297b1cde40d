"""Conditioning and twin worlds for stock Pyro inference."""
