"""Problems, traces, the files that hold them, and grading. Nothing here needs torch."""
