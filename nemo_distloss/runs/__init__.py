"""What turns a config into a run: its checks, its folder, and the callbacks that it runs with. Internal."""
