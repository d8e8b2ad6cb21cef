"""What every package shares: errors, messages, files, options and the job lifecycle. Nothing here is slow to import."""

VERSION = "0.2.0.dev0"
