"""The policy-gradient losses."""
