"""Loading a model, rendering its prompts, and running its blocks under our own attention layout."""
