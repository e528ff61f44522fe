"""What each event does to the state. A handler that raises has changed nothing."""
