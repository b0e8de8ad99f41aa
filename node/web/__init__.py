"""The node's HTTP face: predictions, submissions, metrics and the dashboard."""
