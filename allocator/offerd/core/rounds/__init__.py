"""The round: who is offered what, in DRF order."""
