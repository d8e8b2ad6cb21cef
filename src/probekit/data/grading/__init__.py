"""Finding a reply's answer, and judging it. Nothing here needs torch."""
