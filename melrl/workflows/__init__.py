"""The commands that are built on runs and their configs: study, probe, plan and doctor."""
