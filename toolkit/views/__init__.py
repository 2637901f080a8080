"""Shows graphs and schedules to people."""
