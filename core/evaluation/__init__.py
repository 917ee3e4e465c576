"""Identity and motion metrics, the report, and calibration."""
