"""LLVM IR as text, for the plugins that compile through LLVM. Nothing here imports it."""
