"""One service as several processes, one a GPU. Rank 0 leads, and the others do as it says."""
