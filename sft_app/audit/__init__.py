"""Profile, verify, trace and evaluate. They return data and print nothing."""
