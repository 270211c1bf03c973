"""The planar point robot and its tasks."""
