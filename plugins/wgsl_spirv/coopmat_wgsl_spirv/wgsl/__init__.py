"""WGSL text."""
