"""Judging: cases, a judge for each level, backends, golden files, reports and the suite."""
