"""On the driver: what each verb does, in which order, and what is retried."""
