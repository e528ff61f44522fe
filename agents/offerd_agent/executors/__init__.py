"""Custom executors: programs of a Mesos framework that run its tasks themselves."""
