"""The strategies of pools."""
