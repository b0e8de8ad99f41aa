"""The daemon: its loop, its store and its HTTP face."""
