"""A subject that runs a robot, a Reactor that answers as the world, and a judge."""
