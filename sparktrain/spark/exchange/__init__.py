"""How a round travels between the driver and the executors."""
