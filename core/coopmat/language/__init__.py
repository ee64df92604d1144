"""The kernel language: Python source in, IR out."""
