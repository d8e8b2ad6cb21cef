"""The HTTP endpoint: the OpenAI chat protocol, with a probe's score on every response."""
