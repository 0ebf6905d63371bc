"""The DPO family."""
