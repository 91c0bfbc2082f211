"""keys -> samples -> batch -> transport -> device. `build` chains the stages."""
