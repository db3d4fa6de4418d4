"""The `hyperopt` section as a sweep: its search space, and its trials on the common scheduler."""
