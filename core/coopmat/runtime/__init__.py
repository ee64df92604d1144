"""Devices, arrays, launches and caches."""
