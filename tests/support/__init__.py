"""What several test files share: states, reference results and injected faults."""
