"""Adapters for launchers: `preemption`, `ray_train` and `lightning`. Import the one you use."""
