"""Lowering, the optimisations that generated code needs, and emitters that plugins share."""
