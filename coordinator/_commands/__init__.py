"""Other people's programs as the leader's work: `run`, `cron` and `once`."""
