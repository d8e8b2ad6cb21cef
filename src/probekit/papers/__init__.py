"""Two papers' metacognition tests, reasoning loop and training recipes. Only `api` imports this."""
