"""From a volume or a folder of scans to results and reports."""
