"""Searching, checking and timing kernels. Importing this loads neither Optuna nor torch: workers start sooner."""
