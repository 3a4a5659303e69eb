"""Is the model ready? Teacher and student are measured side by side, and gates judge the difference."""
