"""Problems, traces, and the files that hold them. Nothing here needs torch."""
