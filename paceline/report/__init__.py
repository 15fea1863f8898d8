"""What a run folder says about its run: the verdict, and the page. Imports no torch."""
