"""SPIR-V, as assembly text and as words."""
