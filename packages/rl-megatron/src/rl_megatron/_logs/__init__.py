"""Where a step's metrics and episodes go: files, the console and dashboards."""
