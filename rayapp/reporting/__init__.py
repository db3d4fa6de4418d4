"""What people see of a run: progress, tables, the HTML report, TensorBoard and trackers."""
