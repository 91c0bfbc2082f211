"""The one meter and its windows; CPU load, memory and device time."""
