"""From flags to settings. Importing these modules imports nothing heavy."""
