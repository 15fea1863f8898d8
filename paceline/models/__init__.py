"""Finding, building and running models. `hub` is the only module here that needs no torch."""
