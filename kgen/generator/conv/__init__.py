"""The strategies of convolutions."""
