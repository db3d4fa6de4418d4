"""What people see of a run: progress, tables and TensorBoard files."""
