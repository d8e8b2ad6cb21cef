"""A probe at work: live scores, votes and stopping, steering, and the endpoint."""
