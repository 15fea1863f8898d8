"""An environment turns one prompt into a scored group."""
